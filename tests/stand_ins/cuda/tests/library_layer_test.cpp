// The failures and the clean-up in Towpath's calls into cuBLASLt, cuFile and NCCL.

#include "fixtures.hpp"

#include <support/gpus.hpp>

#include <fcntl.h>

namespace towpath::test {
namespace {

struct with_libraries {
  std::shared_ptr<gpu::port> way = must(gpu::open({device_kind::cuda}));
  gpu::device& hardware = way->hardware();
  gpu::memory buffer = must(hardware.allocate(page));
};

} // namespace

BOOST_AUTO_TEST_SUITE(library_layer_test)

TOWPATH_PROCESS_CASE(a_product_whose_plan_failed_is_planned_again, with_libraries) {
  auto queue = must(hardware.make_stream());
  const gpu::matrix_product product{buffer.start, buffer.start, buffer.start + 1024, 3, 8, 8};
  cuStandInFail("cublasLtMatmulAlgoGetHeuristic", CUDA_ERROR_NOT_SUPPORTED, 1);
  BOOST_CHECK(fails(queue->multiply(product), errc::io, "cuBLASLt has failed: not supported"));
  must(queue->multiply(product));
  must(queue->multiply(product));
  must(queue->drain());
  BOOST_TEST(cuStandInCount("cublasLtMatmulAlgoGetHeuristic") == 1U);
  queue = nullptr;
  for (const std::string kind : {"", "MatrixLayout", "MatmulDesc", "MatmulPreference"})
    BOOST_TEST(cuStandInCount(("cublasLt" + kind + "Create").c_str()) ==
               cuStandInCount(("cublasLt" + kind + "Destroy").c_str()));
}

TOWPATH_PROCESS_CASE(a_read_uses_a_buffers_registration_while_that_lasts, with_libraries) {
  const unique_fd descriptor{::open("/proc/self/exe", O_RDONLY | O_CLOEXEC)};
  cuStandInFail("cuFileHandleRegister", CUDA_ERROR_INVALID_VALUE, 1);
  BOOST_CHECK(fails(hardware.open_file(descriptor.get()), errc::no_capable_backend, "cuFile"));
  cuStandInFail("cuFileBufRegister", CUDA_ERROR_INVALID_VALUE, 1);
  BOOST_CHECK(fails(hardware.register_for_files(buffer), errc::io, "cuFile"));

  const auto file = must(hardware.open_file(descriptor.get()));
  auto registered = must(hardware.register_for_files(buffer));
  const std::span inside{gpu::pointer_to(buffer.start + 512), 512};
  BOOST_TEST(file->read(inside, 0) == 512);
  BOOST_TEST(cuStandInCount("bounced cuFile read") == 0U);
  BOOST_TEST(file->write(inside, 0) == -EBADF);
  registered = {};
  BOOST_TEST(cuStandInCount("cuFileBufDeregister") == 1U);
  BOOST_TEST(file->read(inside, 0) == 512);
}

TOWPATH_PROCESS_CASE(a_communicators_id_is_checked, with_libraries) {
  auto id = must(hardware.new_communicator_id());
  BOOST_CHECK(fails(hardware.connect(std::span{id}.first(8), 0), errc::protocol, "malformed"));
  std::ranges::fill(id, std::byte{});
  BOOST_CHECK(fails(hardware.connect(id, 0), errc::io, "NCCL has failed"));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
