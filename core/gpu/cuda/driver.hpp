#pragma once

#include <towpath/core/gpu/device.hpp>
#include <towpath/core/os/shared_library.hpp>

#include <cuda.h>

// NVIDIA's headers rename functions to their current versions, so names are expanded before use.
#define TOWPATH_QUOTE(name) #name
// NOLINTBEGIN(bugprone-macro-parentheses)
#define TOWPATH_SYMBOL(name) decltype(&::name) name = library.find(TOWPATH_QUOTE(name))
// NOLINTEND(bugprone-macro-parentheses)

namespace towpath::gpu::cuda {

/// The driver's API, which needs no runtime to be linked, and shares the engine's own contexts.
struct driver {
  shared_library library{"libcuda.so.1"};
  TOWPATH_SYMBOL(cuInit);
  TOWPATH_SYMBOL(cuGetErrorString);
  TOWPATH_SYMBOL(cuDriverGetVersion);
  TOWPATH_SYMBOL(cuDeviceGetCount);
  TOWPATH_SYMBOL(cuDeviceGet);
  TOWPATH_SYMBOL(cuDeviceGetAttribute);
  TOWPATH_SYMBOL(cuDeviceGetPCIBusId);
  TOWPATH_SYMBOL(cuDevicePrimaryCtxRetain);
  TOWPATH_SYMBOL(cuCtxPushCurrent);
  TOWPATH_SYMBOL(cuCtxPopCurrent);
  TOWPATH_SYMBOL(cuCtxGetStreamPriorityRange);
  TOWPATH_SYMBOL(cuModuleLoadData);
  TOWPATH_SYMBOL(cuModuleGetFunction);
  TOWPATH_SYMBOL(cuLaunchKernel);
  TOWPATH_SYMBOL(cuStreamCreateWithPriority);
  TOWPATH_SYMBOL(cuStreamDestroy);
  TOWPATH_SYMBOL(cuStreamIsCapturing);
  TOWPATH_SYMBOL(cuStreamQuery);
  TOWPATH_SYMBOL(cuStreamSynchronize);
  TOWPATH_SYMBOL(cuStreamWaitEvent);
  TOWPATH_SYMBOL(cuThreadExchangeStreamCaptureMode);
  TOWPATH_SYMBOL(cuEventCreate);
  TOWPATH_SYMBOL(cuEventDestroy);
  TOWPATH_SYMBOL(cuEventRecord);
  TOWPATH_SYMBOL(cuEventQuery);
  TOWPATH_SYMBOL(cuEventSynchronize);
  TOWPATH_SYMBOL(cuMemcpyAsync);
  TOWPATH_SYMBOL(cuMemcpy2DAsync);
  TOWPATH_SYMBOL(cuMemAlloc);
  TOWPATH_SYMBOL(cuMemFree);
  TOWPATH_SYMBOL(cuMemHostAlloc);
  TOWPATH_SYMBOL(cuMemFreeHost);
  TOWPATH_SYMBOL(cuMemHostRegister);
  TOWPATH_SYMBOL(cuMemHostUnregister);
  TOWPATH_SYMBOL(cuMemGetAddressRange);
  TOWPATH_SYMBOL(cuMemGetHandleForAddressRange);
  TOWPATH_SYMBOL(cuPointerGetAttributes);
  TOWPATH_SYMBOL(cuIpcGetMemHandle);
  TOWPATH_SYMBOL(cuIpcOpenMemHandle);
  TOWPATH_SYMBOL(cuIpcCloseMemHandle);

  /// `doing` completes "cannot ...".
  status check(CUresult outcome, const char* doing) const;
};

/// One GPU's primary context, which is the one that the CUDA runtime uses. It is never released.
struct context {
  /// Makes it current on this thread for a scope, and leaves the caller's own as it was.
  class entered {
  public:
    explicit entered(const context& which);
    entered(const entered&) = delete;
    entered& operator=(const entered&) = delete;
    ~entered();

    const driver* operator->() const { return api_; }

  private:
    const driver* api_;
    bool pushed_;
    CUstreamCaptureMode capture_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  const driver* api = nullptr;
  CUcontext handle = nullptr;
};

} // namespace towpath::gpu::cuda
