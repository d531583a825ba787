#include <towpath/core/gpu/cuda/driver.hpp>

namespace towpath::gpu::cuda {

status driver::check(CUresult outcome, const char* doing) const {
  if (outcome == CUDA_SUCCESS)
    return {};
  const char* words = nullptr;
  if (cuGetErrorString(outcome, &words) != CUDA_SUCCESS || words == nullptr)
    words = "an unknown error";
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
