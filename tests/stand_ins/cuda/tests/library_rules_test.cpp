// The stand-in refuses what the headers of cuBLASLt, cuFile and NCCL forbid.

#include "fixtures.hpp"

#include <cublasLt.h>
#include <cufile.h>
#include <nccl.h>

#include <fcntl.h>

namespace towpath::test {
namespace {

using gpu::pointer_to;

/// Whether a call fails, and is reported as a misuse.
template <class Call>
bool is_refused(Call succeeds) {
  const auto before = cuStandInCount("misuse");
  return !succeeds() && cuStandInCount("misuse") == before + 1;
}

#define TOWPATH_REFUSED(...) BOOST_CHECK(is_refused([&] { return __VA_ARGS__; }))

struct with_cublas : on_first_gpu {
  with_cublas() {
    cublasLtCreate(&handle);
    cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulPreferenceCreate(&preference);
  }

  static cublasLtMatrixLayout_t matrix(cudaDataType type, int rows, int columns) {
    cublasLtMatrixLayout_t made = nullptr;
    cublasLtMatrixLayoutCreate(&made, type, rows, columns, rows);
    return made;
  }

  bool plan(cublasLtMatrixLayout_t right) {
    int found = 0;
    return cublasLtMatmulAlgoGetHeuristic(handle, operation, in, right, out, out, preference, 1,
                                          &best, &found) == CUBLAS_STATUS_SUCCESS;
  }

  bool multiply(CUdeviceptr from, std::size_t workspace_size = page) const {
    const float one = 1;
    const float zero = 0;
    return cublasLtMatmul(handle, operation, &one, pointer_to(from), in, pointer_to(from), in,
                          &zero, pointer_to(scratch), out, pointer_to(scratch), out, &best.algo,
                          pointer_to(workspace), workspace_size, stream) == CUBLAS_STATUS_SUCCESS;
  }

  cublasLtHandle_t handle = nullptr;
  cublasLtMatmulDesc_t operation = nullptr;
  cublasLtMatmulPreference_t preference = nullptr;
  cublasLtMatrixLayout_t in = matrix(CUDA_R_16BF, 8, 8);
  cublasLtMatrixLayout_t out = matrix(CUDA_R_32F, 8, 8);
  cublasLtMatmulHeuristicResult_t best{};
  CUdeviceptr workspace = allocate();
};

struct with_nccl : on_first_gpu {
  with_nccl() { ncclGetUniqueId(&id); }

  ncclComm_t join(int rank) const {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t made = nullptr;
    BOOST_REQUIRE(ncclCommInitRankConfig(&made, 2, id, rank, &config) == ncclInProgress);
    return made;
  }

  static ncclResult_t state_of(ncclComm_t end) {
    auto state = ncclInternalError;
    ncclCommGetAsyncError(end, &state);
    return state;
  }

  static bool settles(ncclComm_t end) {
    return eventually([end] { return state_of(end) == ncclSuccess; });
  }

  bool send(ncclComm_t end, int peer = 1) const {
    return ncclSend(pointer_to(scratch), 4, ncclUint8, peer, end, stream) == ncclInProgress;
  }

  ncclUniqueId id{};
};

} // namespace

BOOST_AUTO_TEST_SUITE(library_rules_test)

TOWPATH_PROCESS_CASE(a_product_keeps_to_its_shapes_alignment_and_workspace, with_cublas) {
  const std::uint64_t bytes = page;
  const auto prefer = [&](std::size_t size) {
    return cublasLtMatmulPreferenceSetAttribute(preference,
                                                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &bytes,
                                                size) == CUBLAS_STATUS_SUCCESS;
  };
  TOWPATH_REFUSED(prefer(4));
  BOOST_REQUIRE(prefer(8));
  TOWPATH_REFUSED(matrix(CUDA_R_16BF, 0, 8) != nullptr);
  TOWPATH_REFUSED(plan(matrix(CUDA_R_16BF, 16, 8)));
  BOOST_REQUIRE(plan(in));
  const auto source = allocate();
  TOWPATH_REFUSED(multiply(source + 16));
  TOWPATH_REFUSED(multiply(source, page / 2));
  enter(1);
  TOWPATH_REFUSED(multiply(source));
  enter(0);
  BOOST_CHECK(multiply(source));
  TOWPATH_SUCCEEDS(cuStreamSynchronize(stream));
  BOOST_CHECK(multiply(allocate(64)));
  TOWPATH_MISUSE(ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
}

TOWPATH_PROCESS_CASE(a_file_and_a_buffer_are_registered_once_and_stay_valid, on_first_gpu) {
  unique_fd file{::open("/proc/self/exe", O_RDONLY | O_CLOEXEC)};
  CUfileDescr_t described{.type = CU_FILE_HANDLE_TYPE_OPAQUE_FD, .handle = {.fd = file.get()}};
  CUfileHandle_t handle = nullptr;
  auto* buffer = pointer_to(scratch);
  BOOST_REQUIRE(cuFileHandleRegister(&handle, &described).err == CU_FILE_SUCCESS);
  TOWPATH_REFUSED(cuFileHandleRegister(&handle, &described).err == CU_FILE_SUCCESS);
  TOWPATH_REFUSED(cuFileBufDeregister(buffer).err == CU_FILE_SUCCESS);
  TOWPATH_REFUSED(cuFileBufRegister(buffer, 2 * page, 0).err == CU_FILE_SUCCESS);
  BOOST_REQUIRE(cuFileBufRegister(buffer, 16, 0).err == CU_FILE_SUCCESS);
  TOWPATH_REFUSED(cuFileBufRegister(buffer, 16, 0).err == CU_FILE_SUCCESS);
  TOWPATH_REFUSED(cuFileRead(handle, buffer, 16, 0, 4) >= 0);
  BOOST_TEST(cuFileRead(handle, buffer, 4, 0, 4) == 4);
  BOOST_TEST(read(scratch + 4) == 0x464c457fU);
  BOOST_TEST(cuStandInCount("bounced cuFile read") == 0U);
  BOOST_TEST(cuFileRead(handle, buffer + 4, 4, 0, 0) == 4);
  BOOST_TEST(cuStandInCount("bounced cuFile read") == 1U);
  file = {};
  TOWPATH_REFUSED(cuFileRead(handle, buffer, 4, 0, 0) >= 0);
  TOWPATH_SUCCEEDS(cuMemFree(scratch));
  TOWPATH_REFUSED(cuFileBufDeregister(buffer).err == CU_FILE_SUCCESS);
}

TOWPATH_PROCESS_CASE(two_ranks_cannot_share_a_gpu, with_nccl) {
  auto* first = join(0);
  BOOST_TEST(state_of(first) == ncclInProgress);
  TOWPATH_REFUSED(send(first));
  join(1);
  BOOST_TEST(state_of(first) == ncclInvalidUsage);
}

TOWPATH_PROCESS_CASE(a_send_holds_up_its_stream_until_it_is_aborted, with_nccl) {
  auto* first = join(0);
  enter(1);
  join(1);
  enter(0);
  BOOST_TEST(state_of(first) == ncclSuccess);
  TOWPATH_REFUSED(send(first, 0));
  BOOST_CHECK(send(first));
  TOWPATH_REFUSED(send(first));
  // It is not on the stream while it is in progress.
  BOOST_TEST(state_of(first) == ncclInProgress);
  TOWPATH_SUCCEEDS(cuStreamQuery(stream));
  BOOST_REQUIRE(settles(first));
  BOOST_CHECK(never_succeeds([&] { return cuStreamQuery(stream); }));
  BOOST_TEST(ncclCommAbort(first) == ncclSuccess);
  TOWPATH_SUCCEEDS(cuStreamSynchronize(stream));
  TOWPATH_REFUSED(send(first));
}

TOWPATH_PROCESS_CASE(a_receive_has_the_size_of_its_send, with_nccl) {
  auto* first = join(0);
  enter(1);
  auto* second = join(1);
  auto* receiving = make_stream();
  BOOST_REQUIRE(settles(first) && settles(second) && send(first));
  ncclRecv(pointer_to(allocate()), 8, ncclUint8, 0, second, receiving);
  BOOST_REQUIRE(settles(first) && settles(second));
  TOWPATH_MISUSE(ILLEGAL_ADDRESS, cuStreamSynchronize(receiving));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
