#include <towpath/core/gpu/cuda/driver.hpp>

namespace towpath::gpu::cuda {

status driver::check(CUresult outcome, const char* doing) const {
  if (outcome == CUDA_SUCCESS)
    return {};
  const char* words = nullptr;
  if (cuGetErrorString(outcome, &words) != CUDA_SUCCESS || words == nullptr)
    words = "an unknown error";
  // `cuInit` comes before every other call, and a fork undoes it for good.
  if (outcome == CUDA_ERROR_NOT_INITIALIZED)
    return fail(errc::no_capable_backend,
                "CUDA cannot {}: {} ({}), as in a process that was forked after its parent had "
                "started CUDA; spawn the process instead, or fork it sooner",
                doing, words, static_cast<int>(outcome));
  return fail(outcome == CUDA_ERROR_OUT_OF_MEMORY ? errc::out_of_memory : errc::io,
              "CUDA cannot {}: {} ({})", doing, words, static_cast<int>(outcome));
}

context::entered::entered(const context& which)
    : api_(which.api), pushed_(api_->cuCtxPushCurrent(which.handle) == CUDA_SUCCESS) {
  // Otherwise an allocation or a wait of ours would spoil a graph that the engine is capturing.
  api_->cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

context::entered::~entered() {
  api_->cuThreadExchangeStreamCaptureMode(&capture_mode_);
  if (CUcontext ours = nullptr; pushed_)
    api_->cuCtxPopCurrent(&ours);
}

} // namespace towpath::gpu::cuda
