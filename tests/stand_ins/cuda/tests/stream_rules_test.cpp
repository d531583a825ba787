// The stand-in refuses what cuda.h forbids: streams, events, launches and captures.

#include "fixtures.hpp"

#include <fstream>
#include <set>

namespace towpath::test {
namespace {

struct capturing : on_first_gpu {
  capturing() { begin(); }

  void begin(CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL) const {
    TOWPATH_SUCCEEDS(cuStreamBeginCapture(stream, mode));
  }

  static CUresult end(CUstream origin) {
    CUgraph graph = nullptr;
    return cuStreamEndCapture(origin, &graph);
  }

  CUresult allocate_on_a_thread(CUstreamCaptureMode mode) const {
    auto outcome = CUDA_ERROR_UNKNOWN;
    std::thread{[&] {
      CUdeviceptr start = 0;
      cuCtxPushCurrent(context);
      cuThreadExchangeStreamCaptureMode(&mode);
      outcome = cuMemAlloc(&start, page);
    }}.join();
    return outcome;
  }

  CUstream other = make_stream();
};

} // namespace

BOOST_AUTO_TEST_SUITE(stream_rules_test)

TOWPATH_PROCESS_CASE(streams_run_in_any_order_unless_one_waits_for_another, on_first_gpu) {
  const auto first = make_stream();
  const auto source = allocate();
  write(source, 1);
  for (const bool waits : {false, true}) {
    std::set<std::uint32_t> seen;
    for (int round = 0; round < 40; ++round) {
      write(scratch, 0);
      TOWPATH_SUCCEEDS(cuStreamSynchronize(stream));
      TOWPATH_SUCCEEDS(cuMemcpyAsync(scratch, source, 4, first));
      if (waits)
        TOWPATH_SUCCEEDS(cuStreamWaitEvent(stream, record(first), 0));
      seen.insert(read(scratch));
      TOWPATH_SUCCEEDS(cuStreamSynchronize(first));
    }
    BOOST_CHECK(seen == (waits ? std::set{1U} : std::set{0U, 1U}));
  }
}

TOWPATH_PROCESS_CASE(an_event_has_what_was_queued_when_it_was_recorded, on_first_gpu) {
  const auto before = record(stream);
  auto& released = hold(stream);
  const auto after = record(stream);
  TOWPATH_SUCCEEDS(cuEventSynchronize(before));
  BOOST_CHECK(never_succeeds([&] { return cuEventQuery(after); }));
  BOOST_CHECK(never_succeeds([&] { return cuStreamQuery(stream); }));
  TOWPATH_SUCCEEDS(cuStreamDestroy(stream));
  released = 1;
  TOWPATH_SUCCEEDS(cuEventSynchronize(after));
}

TOWPATH_PROCESS_CASE(the_legacy_stream_takes_turns_with_blocking_streams_alone, on_first_gpu) {
  const auto blocking = make_stream(CU_STREAM_DEFAULT);
  hold(stream);
  for (const auto& [held, asked] : {std::pair{blocking, CU_STREAM_LEGACY}, {nullptr, blocking}}) {
    auto& released = hold(held);
    BOOST_CHECK(never_succeeds([behind = asked] { return cuStreamQuery(behind); }));
    released = 1;
    TOWPATH_SUCCEEDS(cuStreamSynchronize(asked));
  }
}

TOWPATH_PROCESS_CASE(a_handle_is_of_one_context_and_ends_with_its_object, on_first_gpu) {
  const auto event = record(stream);
  enter(1);
  const auto elsewhere = make_stream();
  TOWPATH_MISUSE(INVALID_HANDLE, cuEventRecord(event, elsewhere));
  TOWPATH_MISUSE(INVALID_HANDLE, launch(scratch, scratch));
  TOWPATH_SUCCEEDS(cuStreamWaitEvent(elsewhere, event, 0));
  TOWPATH_SUCCEEDS(cuEventDestroy(event));
  TOWPATH_MISUSE(INVALID_HANDLE, cuEventQuery(event));
  TOWPATH_SUCCEEDS(cuStreamDestroy(elsewhere));
  TOWPATH_MISUSE(INVALID_HANDLE, cuStreamSynchronize(elsewhere));
  TOWPATH_MISUSE(INVALID_HANDLE, cuStreamDestroy(nullptr));
}

TOWPATH_PROCESS_CASE(flags_are_checked, on_first_gpu) {
  CUevent event = nullptr;
  TOWPATH_MISUSE(INVALID_VALUE, cuEventCreate(&event, CU_EVENT_INTERPROCESS));
  TOWPATH_MISUSE(INVALID_VALUE, cuStreamCreateWithPriority(&stream, 2, 0));
  TOWPATH_MISUSE(INVALID_VALUE, cuStreamWaitEvent(stream, record(stream), CU_EVENT_WAIT_EXTERNAL));
}

TOWPATH_PROCESS_CASE(a_kernel_is_found_in_nvccs_image_for_this_gpu, on_first_gpu) {
  CUmodule module = nullptr;
  TOWPATH_MISUSE(INVALID_IMAGE, cuModuleLoadData(&module, "this text is not an image"));
  const std::array<std::uint32_t, 4> empty_fatbin{0xba55ed50, 0x100001};
  TOWPATH_MISUSE(NO_BINARY_FOR_GPU, cuModuleLoadData(&module, &empty_fatbin));
  TOWPATH_SUCCEEDS(cuModuleLoadData(&module, towpath_gpu_kernels));
  TOWPATH_MISUSE(NOT_FOUND, cuModuleGetFunction(&kernel, module, "copy"));
}

TOWPATH_PROCESS_CASE(a_launch_has_a_shape_that_its_kernel_takes, on_first_gpu) {
  TOWPATH_MISUSE(INVALID_VALUE, launch(scratch, scratch, 0));
  TOWPATH_MISUSE(INVALID_VALUE, launch(scratch, scratch, 1U << 31U));
  TOWPATH_MISUSE(INVALID_VALUE, launch(scratch, scratch, 1, 2048));
  TOWPATH_MISUSE(INVALID_VALUE, launch(scratch, scratch, 1, 48));
  TOWPATH_MISUSE(INVALID_VALUE,
                 cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, stream, nullptr, nullptr));
  write(scratch, 9);
  TOWPATH_SUCCEEDS(launch(scratch + 4, scratch));
  BOOST_TEST(read(scratch + 4) == 9U);
}

TOWPATH_PROCESS_CASE(a_launch_agrees_with_what_nvcc_has_compiled, on_first_gpu) {
  std::ifstream file{TOWPATH_WRONG_KERNELS};
  const std::string image{std::istreambuf_iterator{file}, {}};
  CUmodule module = nullptr;
  TOWPATH_SUCCEEDS(cuModuleLoadData(&module, image.data()));
  TOWPATH_SUCCEEDS(cuModuleGetFunction(&kernel, module, "copy_strided"));
  TOWPATH_MISUSE(INVALID_IMAGE, launch(scratch, scratch));
  TOWPATH_SUCCEEDS(cuModuleGetFunction(&kernel, module, "no_job_has_this"));
  TOWPATH_MISUSE(INVALID_VALUE, launch(scratch, scratch, 1, 96));
  TOWPATH_MISUSE(NOT_FOUND, launch(scratch, scratch, 1, 64));
}

TOWPATH_PROCESS_CASE(captured_work_does_not_run, capturing) {
  write(scratch, 0);
  TOWPATH_MISUSE(ILLEGAL_STATE, cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  std::thread{[&] {
    cuCtxPushCurrent(context);
    TOWPATH_MISUSE(STREAM_CAPTURE_WRONG_THREAD, end(stream));
  }}.join();
  TOWPATH_SUCCEEDS(end(stream));
  BOOST_TEST(read(scratch) != 0U);
}

TOWPATH_PROCESS_CASE(waiting_for_captured_work_spoils_the_capture, capturing) {
  TOWPATH_MISUSE(STREAM_CAPTURE_UNSUPPORTED, cuStreamSynchronize(stream));
  auto status = CU_STREAM_CAPTURE_STATUS_NONE;
  TOWPATH_SUCCEEDS(cuStreamIsCapturing(stream, &status));
  BOOST_TEST(status == CU_STREAM_CAPTURE_STATUS_INVALIDATED);
  TOWPATH_DECLINED(STREAM_CAPTURE_INVALIDATED, launch(scratch, scratch));
  TOWPATH_DECLINED(STREAM_CAPTURE_INVALIDATED, end(stream));
  begin(CU_STREAM_CAPTURE_MODE_RELAXED);
  TOWPATH_MISUSE(CAPTURED_EVENT, cuEventQuery(record(stream)));
  TOWPATH_DECLINED(STREAM_CAPTURE_INVALIDATED, end(stream));
}

TOWPATH_PROCESS_CASE(an_unsafe_call_spoils_a_capture_unless_a_mode_allows_it, capturing) {
  TOWPATH_SUCCEEDS(allocate_on_a_thread(CU_STREAM_CAPTURE_MODE_RELAXED));
  TOWPATH_SUCCEEDS(allocate_on_a_thread(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  TOWPATH_MISUSE(STREAM_CAPTURE_UNSUPPORTED, allocate_on_a_thread(CU_STREAM_CAPTURE_MODE_GLOBAL));
  TOWPATH_DECLINED(STREAM_CAPTURE_INVALIDATED, end(stream));
  begin(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  TOWPATH_SUCCEEDS(allocate_on_a_thread(CU_STREAM_CAPTURE_MODE_GLOBAL));
  TOWPATH_MISUSE(STREAM_CAPTURE_UNSUPPORTED, cuStreamSynchronize(other));
}

TOWPATH_PROCESS_CASE(a_stream_that_is_drawn_into_a_capture_must_be_joined, capturing) {
  TOWPATH_SUCCEEDS(cuStreamWaitEvent(other, record(stream), 0));
  TOWPATH_MISUSE(STREAM_CAPTURE_UNMATCHED, end(other));
  TOWPATH_MISUSE(STREAM_CAPTURE_UNJOINED, end(stream));
  begin();
  TOWPATH_SUCCEEDS(cuStreamWaitEvent(other, record(stream), 0));
  TOWPATH_SUCCEEDS(cuStreamWaitEvent(stream, record(other), 0));
  TOWPATH_SUCCEEDS(end(stream));
}

TOWPATH_PROCESS_CASE(a_capture_waits_for_nothing_outside_itself, capturing) {
  TOWPATH_MISUSE(STREAM_CAPTURE_ISOLATION, cuStreamWaitEvent(stream, record(other), 0));
  TOWPATH_SUCCEEDS(cuStreamBeginCapture(other, CU_STREAM_CAPTURE_MODE_GLOBAL));
  TOWPATH_MISUSE(STREAM_CAPTURE_MERGE, cuStreamWaitEvent(other, record(stream), 0));
}

TOWPATH_PROCESS_CASE(the_legacy_stream_is_unusable_while_a_blocking_one_captures, on_first_gpu) {
  const auto event = record(stream);
  TOWPATH_MISUSE(STREAM_CAPTURE_UNSUPPORTED,
                 cuStreamBeginCapture(nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL));
  TOWPATH_SUCCEEDS(
      cuStreamBeginCapture(make_stream(CU_STREAM_DEFAULT), CU_STREAM_CAPTURE_MODE_GLOBAL));
  auto status = CU_STREAM_CAPTURE_STATUS_NONE;
  TOWPATH_DECLINED(STREAM_CAPTURE_IMPLICIT, cuStreamIsCapturing(nullptr, &status));
  TOWPATH_MISUSE(STREAM_CAPTURE_IMPLICIT, cuEventRecord(event, nullptr));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
