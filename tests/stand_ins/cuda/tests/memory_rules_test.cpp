// The stand-in refuses what cuda.h forbids: starting, contexts, memory and CUDA IPC.

#include "fixtures.hpp"

namespace towpath::test {
namespace {

using gpu::address_of;

CUresult open(CUdeviceptr& start, const CUipcMemHandle& handle) {
  return cuIpcOpenMemHandle(&start, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
}

std::uint64_t buffer_id(CUdeviceptr where) {
  std::uint64_t id = 0;
  TOWPATH_SUCCEEDS(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, where));
  return id;
}

struct importer : exporter, on_first_gpu {
  importer() { TOWPATH_SUCCEEDS(open(theirs, handle())); }

  CUdeviceptr theirs = 0;
};

} // namespace

BOOST_AUTO_TEST_SUITE(memory_rules_test)

TOWPATH_PROCESS_CASE(nothing_works_before_the_driver_is_started, not_started) {
  int count = 0;
  TOWPATH_MISUSE(NOT_INITIALIZED, cuDeviceGetCount(&count));
  TOWPATH_MISUSE(INVALID_VALUE, cuInit(1));
  TOWPATH_SUCCEEDS(cuInit(0));
  TOWPATH_SUCCEEDS(cuDeviceGetCount(&count));
  BOOST_TEST(count == 2);
  TOWPATH_MISUSE(INVALID_DEVICE, cuDeviceGet(&count, 2));
}

TOWPATH_PROCESS_CASE(a_process_sees_the_gpus_that_are_listed_for_it, not_started) {
  ::setenv("CUDA_VISIBLE_DEVICES", "", 1); // NOLINT(concurrency-mt-unsafe)
  TOWPATH_DECLINED(NO_DEVICE, cuInit(0));
  ::setenv("CUDA_VISIBLE_DEVICES", "1", 1); // NOLINT(concurrency-mt-unsafe)
  TOWPATH_SUCCEEDS(cuInit(0));
  std::array<char, 13> id{};
  TOWPATH_SUCCEEDS(cuDeviceGetPCIBusId(id.data(), 13, 0));
  BOOST_TEST(id.data() == "0000:9B:00.0");
  TOWPATH_MISUSE(INVALID_VALUE, cuDeviceGetPCIBusId(id.data(), 12, 0));
}

TOWPATH_PROCESS_CASE(a_call_needs_a_context_that_is_current_on_its_thread, on_first_gpu) {
  CUdeviceptr start = 0;
  std::thread{[&] { TOWPATH_MISUSE(INVALID_CONTEXT, cuMemAlloc(&start, page)); }}.join();
  TOWPATH_MISUSE(INVALID_CONTEXT, cuCtxPushCurrent(nullptr));
  TOWPATH_SUCCEEDS(cuCtxPopCurrent(nullptr));
  TOWPATH_MISUSE(INVALID_CONTEXT, cuStreamSynchronize(stream));
  TOWPATH_MISUSE(INVALID_CONTEXT, cuCtxPopCurrent(nullptr));
}

TOWPATH_PROCESS_CASE(a_child_that_is_forked_after_the_start_can_do_nothing, on_first_gpu) {
  const auto child = start_child([&] {
    TOWPATH_DECLINED(NOT_INITIALIZED, cuInit(0));
    TOWPATH_DECLINED(NOT_INITIALIZED, cuMemFree(scratch));
  });
  BOOST_TEST(status_of(child) == 0);
  TOWPATH_SUCCEEDS(touch(scratch));
}

BOOST_AUTO_TEST_CASE(the_cpu_cannot_read_a_gpus_memory) {
  const auto status = status_of(start_child([] {
    const on_first_gpu own;
    std::cout << *reinterpret_cast<volatile char*>(gpu::pointer_to(own.scratch));
  }));
  BOOST_TEST((WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV));
}

TOWPATH_PROCESS_CASE(memory_is_freed_once_from_its_start_and_is_not_cleared, on_first_gpu) {
  CUdeviceptr start = 0;
  TOWPATH_MISUSE(INVALID_VALUE, cuMemAlloc(&start, 0));
  TOWPATH_DECLINED(OUT_OF_MEMORY, cuMemAlloc(&start, std::size_t{1} << 40U));
  start = allocate();
  BOOST_TEST(read(start) != 0U);
  TOWPATH_MISUSE(INVALID_VALUE, cuMemFree(start + 256));
  TOWPATH_MISUSE(INVALID_VALUE, cuMemFreeHost(gpu::pointer_to(start)));
  TOWPATH_SUCCEEDS(cuMemFree(start));
  TOWPATH_MISUSE(INVALID_VALUE, cuMemFree(start));
  TOWPATH_MISUSE(INVALID_VALUE, cuMemcpyAsync(scratch, start, 4, stream));
  TOWPATH_DECLINED(NOT_FOUND, cuMemGetAddressRange(nullptr, nullptr, start));
}

TOWPATH_PROCESS_CASE(an_address_is_used_again_and_its_buffer_id_and_handle_are_not, on_first_gpu) {
  const auto start = allocate();
  const auto id = buffer_id(start + 8);
  std::array<CUipcMemHandle, 3> handles{};
  TOWPATH_SUCCEEDS(cuIpcGetMemHandle(&handles[0], start));
  TOWPATH_SUCCEEDS(cuIpcGetMemHandle(&handles[1], start));
  TOWPATH_SUCCEEDS(cuMemFree(start));
  BOOST_TEST(allocate() == start);
  BOOST_TEST(buffer_id(start) != id);
  TOWPATH_SUCCEEDS(cuIpcGetMemHandle(&handles[2], start));
  BOOST_CHECK(std::ranges::equal(handles[0].reserved, handles[1].reserved));
  BOOST_CHECK(!std::ranges::equal(handles[0].reserved, handles[2].reserved));
}

TOWPATH_PROCESS_CASE(work_on_freed_memory_breaks_every_later_call, on_first_gpu) {
  const auto start = allocate();
  TOWPATH_SUCCEEDS(cuMemcpyAsync(scratch, start, 4, stream));
  TOWPATH_SUCCEEDS(cuMemFree(start));
  BOOST_TEST(allocate() == start);
  TOWPATH_MISUSE(ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
  TOWPATH_DECLINED(ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
  enter(1);
  CUdeviceptr other = 0;
  TOWPATH_DECLINED(ILLEGAL_ADDRESS, cuMemAlloc(&other, page));
}

TOWPATH_PROCESS_CASE(a_kernel_cannot_overrun_an_allocation, on_first_gpu) {
  const auto start = allocate(6);
  TOWPATH_SUCCEEDS(touch(start));
  TOWPATH_MISUSE(ILLEGAL_ADDRESS, touch(start + 4));
}

TOWPATH_PROCESS_CASE(a_kernel_cannot_read_an_unaligned_word, on_first_gpu) {
  TOWPATH_MISUSE(MISALIGNED_ADDRESS, touch(scratch + 6));
}

TOWPATH_PROCESS_CASE(a_kernel_cannot_reach_another_gpu_but_a_copy_can, on_first_gpu) {
  enter(1);
  const auto elsewhere = allocate();
  enter(0);
  write(elsewhere, 5);
  BOOST_TEST(read(elsewhere) == 5U);
  TOWPATH_MISUSE(ILLEGAL_ADDRESS, touch(elsewhere));
}

TOWPATH_PROCESS_CASE(a_kernel_reaches_host_memory_only_while_it_is_registered, on_first_gpu) {
  auto* pages = map_pages(1);
  TOWPATH_SUCCEEDS(cuMemHostRegister(pages, page, 0));
  TOWPATH_SUCCEEDS(touch(address_of(pages)));
  TOWPATH_SUCCEEDS(cuMemHostUnregister(pages));
  TOWPATH_MISUSE(ILLEGAL_ADDRESS, touch(address_of(pages)));
}

TOWPATH_PROCESS_CASE(only_a_portable_registration_counts_for_another_gpu, on_first_gpu) {
  auto* pages = map_pages(2);
  enter(1);
  TOWPATH_SUCCEEDS(cuMemHostRegister(pages, page, CU_MEMHOSTREGISTER_PORTABLE));
  TOWPATH_SUCCEEDS(cuMemHostRegister(pages + page, page, 0));
  enter(0);
  TOWPATH_SUCCEEDS(touch(address_of(pages)));
  TOWPATH_MISUSE(ILLEGAL_ADDRESS, touch(address_of(pages + page)));
}

TOWPATH_PROCESS_CASE(memory_is_registered_once_and_unregistered_from_its_start, on_first_gpu) {
  auto* pages = map_pages(4);
  TOWPATH_SUCCEEDS(cuMemHostRegister(pages + page, 2 * page, 0));
  TOWPATH_MISUSE(HOST_MEMORY_ALREADY_REGISTERED, cuMemHostRegister(pages, 2 * page, 0));
  TOWPATH_MISUSE(INVALID_VALUE, cuMemHostUnregister(pages + 2 * page));
  TOWPATH_MISUSE(HOST_MEMORY_NOT_REGISTERED, cuMemHostUnregister(pages));
  TOWPATH_MISUSE(INVALID_VALUE, cuMemHostRegister(gpu::pointer_to(scratch), page, 0));
  ::mprotect(pages, page, PROT_READ);
  TOWPATH_MISUSE(INVALID_VALUE, cuMemHostRegister(pages, page, 0));
  TOWPATH_SUCCEEDS(cuMemHostRegister(pages, page, CU_MEMHOSTREGISTER_READ_ONLY));
  TOWPATH_MISUSE(INVALID_VALUE, cuMemcpyAsync(address_of(pages), scratch, 4, stream));
}

TOWPATH_PROCESS_CASE(registered_memory_must_stay_mapped, on_first_gpu) {
  auto* pages = map_pages(3);
  TOWPATH_SUCCEEDS(cuMemHostRegister(pages, page, 0));
  TOWPATH_SUCCEEDS(cuMemHostRegister(pages + page, page, 0));
  ::munmap(pages, 2 * page);
  TOWPATH_SUCCEEDS(cuMemHostUnregister(pages));
  BOOST_TEST(cuStandInCount("misuse") == 1U);
  TOWPATH_MISUSE(ILLEGAL_ADDRESS, touch(address_of(pages + page)));
}

TOWPATH_PROCESS_CASE(a_copy_stays_within_one_registration_or_wholly_outside, on_first_gpu) {
  auto* pages = map_pages(4);
  TOWPATH_SUCCEEDS(cuMemHostRegister(pages + page, page, 0));
  TOWPATH_SUCCEEDS(cuMemHostRegister(pages + 2 * page, page, 0));
  for (const std::size_t border : {page, 2 * page, 3 * page})
    TOWPATH_MISUSE(INVALID_VALUE,
                   cuMemcpyAsync(scratch, address_of(pages + border - 4), 8, stream));
  TOWPATH_MISUSE(INVALID_VALUE, cuMemcpyAsync(scratch + page - 4, address_of(pages), 8, stream));
  TOWPATH_MISUSE(INVALID_VALUE, cuMemcpyAsync(scratch + 4, scratch, 8, stream));
  TOWPATH_SUCCEEDS(cuMemcpyAsync(scratch, address_of(pages + page), page, stream));
  BOOST_TEST(cuStandInCount("pageable copy") == 0U);
  TOWPATH_SUCCEEDS(cuMemcpyAsync(scratch, address_of(pages), page, stream));
  BOOST_TEST(cuStandInCount("pageable copy") == 1U);
}

TOWPATH_PROCESS_CASE(a_copy_of_rows_has_pitches_that_a_gpu_takes, on_first_gpu) {
  const std::array<std::uint32_t, 4> words{1, 2, 3, 4};
  const auto copy_rows = [&](CUdeviceptr from, std::size_t from_pitch, std::size_t to_pitch,
                             std::size_t rows = 2) {
    const CUDA_MEMCPY2D described{.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                                  .srcDevice = from,
                                  .srcPitch = from_pitch,
                                  .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                                  .dstDevice = scratch,
                                  .dstPitch = to_pitch,
                                  .WidthInBytes = 4,
                                  .Height = rows};
    return cuMemcpy2DAsync(&described, stream);
  };
  TOWPATH_SUCCEEDS(copy_rows(address_of(&words), 8, 4));
  BOOST_TEST(read(scratch + 4) == 3U);
  TOWPATH_MISUSE(INVALID_VALUE, copy_rows(address_of(&words), 2, 4));
  TOWPATH_MISUSE(INVALID_VALUE, copy_rows(address_of(&words), 8, page));
  TOWPATH_MISUSE(INVALID_VALUE, copy_rows(address_of(&words), std::size_t{1} << 31U, 4, 1));
  TOWPATH_MISUSE(INVALID_VALUE, copy_rows(allocate(), 8, 4));
  TOWPATH_SUCCEEDS(copy_rows(allocate(), 512, 1024));
}

TOWPATH_PROCESS_CASE(mapped_memory_cannot_be_shared_nor_used_once_unmapped, on_first_gpu) {
  const auto start = map_segment();
  write(start + granule - 2, 0x12345678);
  BOOST_TEST(read(start + granule - 2) == 0x12345678U);
  CUipcMemHandle handle{};
  TOWPATH_DECLINED(INVALID_VALUE, cuIpcGetMemHandle(&handle, start));
  TOWPATH_MISUSE(INVALID_VALUE, cuMemFree(start));
  TOWPATH_MISUSE(INVALID_VALUE, cuMemUnmap(start, granule / 2));
  TOWPATH_MISUSE(INVALID_VALUE, cuMemAddressFree(start, 4 * granule));
  TOWPATH_SUCCEEDS(cuMemUnmap(start + granule, granule));
  TOWPATH_SUCCEEDS(touch(start));
  TOWPATH_MISUSE(ILLEGAL_ADDRESS, touch(start + granule));
}

TOWPATH_PROCESS_CASE(a_mapping_starts_with_no_access, on_first_gpu) {
  TOWPATH_MISUSE(ILLEGAL_ADDRESS, touch(map_segment(false)));
}

TOWPATH_PROCESS_CASE(a_dma_buf_takes_whole_pages_of_one_allocation, on_first_gpu) {
  int descriptor = -1;
  const auto export_range = [&](CUdeviceptr start, std::size_t size) {
    return cuMemGetHandleForAddressRange(&descriptor, start, size,
                                         CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
  };
  TOWPATH_MISUSE(INVALID_VALUE, export_range(scratch + 256, page));
  TOWPATH_MISUSE(INVALID_VALUE, export_range(scratch, 256));
  TOWPATH_MISUSE(INVALID_VALUE, export_range(scratch, 2 * page));
  TOWPATH_SUCCEEDS(export_range(scratch, page));
}

TOWPATH_PROCESS_CASE(a_process_cannot_open_its_own_memory, on_first_gpu) {
  CUipcMemHandle handle{};
  CUdeviceptr start = 0;
  TOWPATH_DECLINED(INVALID_HANDLE, open(start, handle));
  TOWPATH_MISUSE(INVALID_VALUE, cuIpcGetMemHandle(&handle, scratch + 256));
  TOWPATH_SUCCEEDS(cuIpcGetMemHandle(&handle, scratch));
  TOWPATH_DECLINED(INVALID_CONTEXT, open(start, handle));
  TOWPATH_MISUSE(INVALID_VALUE, cuIpcOpenMemHandle(&start, handle, 0));
}

TOWPATH_PROCESS_CASE(opened_memory_is_the_exporters_until_its_last_close, importer) {
  BOOST_TEST(read(theirs) == 7U);
  CUdeviceptr again = 0;
  TOWPATH_SUCCEEDS(open(again, handle()));
  BOOST_TEST(again == theirs);
  TOWPATH_MISUSE(INVALID_VALUE, cuMemFree(theirs));
  TOWPATH_SUCCEEDS(cuIpcCloseMemHandle(theirs));
  TOWPATH_SUCCEEDS(touch(theirs));
  TOWPATH_SUCCEEDS(cuIpcCloseMemHandle(theirs));
  TOWPATH_MISUSE(INVALID_VALUE, cuIpcCloseMemHandle(theirs));
  BOOST_TEST(free() == 0U);
  TOWPATH_DECLINED(INVALID_HANDLE, open(again, handle()));
  TOWPATH_MISUSE(ILLEGAL_ADDRESS, touch(theirs));
}

TOWPATH_PROCESS_CASE(an_exporter_must_not_free_what_is_open, importer) {
  BOOST_TEST(free() == 1U);
  TOWPATH_MISUSE(ILLEGAL_ADDRESS, touch(theirs));
}

TOWPATH_PROCESS_CASE(what_is_open_outlives_a_killed_exporter_and_its_handle_does_not, importer) {
  kill();
  BOOST_TEST(read(theirs) == 7U);
  TOWPATH_SUCCEEDS(cuIpcCloseMemHandle(theirs));
  TOWPATH_DECLINED(INVALID_HANDLE, open(theirs, handle()));
}

TOWPATH_PROCESS_CASE(opened_memory_belongs_to_the_context_that_opened_it, importer) {
  enter(1);
  TOWPATH_MISUSE(INVALID_CONTEXT, cuIpcCloseMemHandle(theirs));
  CUdeviceptr on_second = 0;
  TOWPATH_SUCCEEDS(open(on_second, handle()));
  enter(0);
  TOWPATH_MISUSE(ILLEGAL_ADDRESS, touch(on_second));
}

TOWPATH_PROCESS_CASE(memory_on_a_gpu_that_a_process_does_not_see_cannot_be_opened, not_started) {
  const exporter peer{1};
  ::setenv("CUDA_VISIBLE_DEVICES", "0", 1); // NOLINT(concurrency-mt-unsafe)
  engine_calls::enter(0);
  CUdeviceptr start = 0;
  TOWPATH_DECLINED(PEER_ACCESS_UNSUPPORTED, open(start, peer.handle()));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
