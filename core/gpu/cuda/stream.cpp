#include <towpath/core/gpu/cuda/stream.hpp>

#include <towpath/core/gpu/cuda/libraries.hpp>
#include <towpath/core/time.hpp>

// From kernel_image.s.
extern "C" const char towpath_gpu_kernels[];

namespace towpath::gpu::cuda {
namespace {

using namespace std::chrono_literals;

// The driver's own waits spin until the end, or sleep at once and wake tens of microseconds late.
// So a wait spins for a while, and then sleeps. Whoever waits for an event has more work queued
// behind it, which hides the delay. Nothing hides it at the end of a stream.
constexpr auto event_spin_time = 100us;
constexpr auto drain_spin_time = 1ms;

template <class Query>
CUresult spin(duration longest, Query query) {
  const auto until = steady_clock::now() + longest;
  auto outcome = query();
  while (outcome == CUDA_ERROR_NOT_READY && steady_clock::now() < until)
    outcome = query();
  return outcome;
}

template <class... Jobs>
constexpr auto kernel_names(const std::variant<Jobs...>*) {
  return std::array{Jobs::kernel...};
}

class cuda_event final : public event {
public:
  cuda_event(const context& gpu, CUevent handle) : gpu_(gpu), handle_(handle) {}
  ~cuda_event() override {
    context::entered {
      gpu_
      } -> cuEventDestroy(handle_);
  }

  result<bool> reached() override {
    const context::entered cuda{gpu_};
    const auto outcome = cuda->cuEventQuery(handle_);
    if (outcome != CUDA_ERROR_NOT_READY)
      TOWPATH_CHECK(cuda->check(outcome, "finish its work"));
    return outcome == CUDA_SUCCESS;
  }

  status wait() override {
    const context::entered cuda{gpu_};
    const auto outcome = spin(event_spin_time, [&] { return cuda->cuEventQuery(handle_); });
    return cuda->check(outcome == CUDA_ERROR_NOT_READY ? cuda->cuEventSynchronize(handle_)
                                                       : outcome,
                       "finish its work");
  }

  CUevent handle() const { return handle_; }

private:
  context gpu_;
  CUevent handle_;
};

class cuda_stream final : public stream {
public:
  cuda_stream(device& owner, const context& gpu, const kernel_table& kernels, CUstream handle)
      : owner_(owner), gpu_(gpu), kernels_(kernels), handle_(handle) {}

  ~cuda_stream() override {
    const context::entered cuda{gpu_};
    multiplier_ = nullptr;
    cuda->cuStreamDestroy(handle_);
  }

  std::uintptr_t handle() const override { return address_of(handle_); }

  status copy(address to, address from, std::size_t size) override {
    const context::entered cuda{gpu_};
    return cuda->check(cuda->cuMemcpyAsync(to, from, size, handle_), "copy");
  }

  status copy_rows(const row_copy& rows) override {
    const CUDA_MEMCPY2D described{.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                                  .srcDevice = rows.from,
                                  .srcPitch = rows.from_pitch,
                                  .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                                  .dstDevice = rows.to,
                                  .dstPitch = rows.to_pitch,
                                  .WidthInBytes = rows.width,
                                  .Height = rows.rows};
    const context::entered cuda{gpu_};
    return cuda->check(cuda->cuMemcpy2DAsync(&described, handle_), "copy");
  }

  status launch(const job& work) override {
    return std::visit(
        [&](auto each) { return launch(each, kernels_[work.index()], shape_of(work)); }, work);
  }

  status multiply(const matrix_product& product) override {
    const context::entered cuda{gpu_};
    if (!multiplier_) {
      TOWPATH_TRY(made, make_multiplier(owner_));
      multiplier_ = std::move(made);
    }
    return multiplier_->multiply(product, handle_);
  }

  result<std::shared_ptr<event>> record() override { return record_event(gpu_, handle_); }

  status wait_for(event& point) override {
    const context::entered cuda{gpu_};
    return cuda->check(cuda->cuStreamWaitEvent(handle_, static_cast<cuda_event&>(point).handle(),
                                               CU_EVENT_WAIT_DEFAULT),
                       "order two streams");
  }

  status drain() override {
    const context::entered cuda{gpu_};
    const auto outcome = spin(drain_spin_time, [&] { return cuda->cuStreamQuery(handle_); });
    if (outcome == CUDA_SUCCESS)
      return {};
    // Whether a stream's own wait spins is a flag of the context, which belongs to the engine.
    if (outcome == CUDA_ERROR_NOT_READY)
      if (const auto end = record())
        static_cast<void>((*end)->wait());
    return cuda->check(cuda->cuStreamSynchronize(handle_), "finish its work");
  }

private:
  template <class Job>
  status launch(Job& work, CUfunction kernel, launch_shape shape) {
    std::uint64_t items = work.items();
    if (items == 0)
      return {};
    std::array<void*, 2> arguments{&work, &items};
    const context::entered cuda{gpu_};
    return cuda->check(cuda->cuLaunchKernel(kernel, shape.blocks, 1, 1,
                                            shape.warps_per_block * warp_lanes, 1, 1, 0, handle_,
                                            arguments.data(), nullptr),
                       "launch a kernel");
  }

  device& owner_;
  context gpu_;
  kernel_table kernels_;
  CUstream handle_;
  std::unique_ptr<multiplier> multiplier_;
};

} // namespace

result<kernel_table> load_kernels(const context& gpu) {
  const context::entered cuda{gpu};
  CUmodule module = nullptr;
  TOWPATH_CHECK(
      cuda->check(cuda->cuModuleLoadData(&module, towpath_gpu_kernels), "load Towpath's kernels"));
  constexpr auto names = kernel_names(static_cast<const job*>(nullptr));
  kernel_table kernels{};
  for (std::size_t at = 0; at < kernels.size(); ++at)
    TOWPATH_CHECK(
        cuda->check(cuda->cuModuleGetFunction(&kernels[at], module, names[at]), "find a kernel"));
  return kernels;
}

result<std::unique_ptr<stream>> make_stream(device& owner, const context& gpu,
                                            const kernel_table& kernels, priority rank) {
  const context::entered cuda{gpu};
  int lowest = 0;
  int highest = 0;
  cuda->cuCtxGetStreamPriorityRange(&lowest, &highest);
  CUstream handle = nullptr;
  TOWPATH_CHECK(
      cuda->check(cuda->cuStreamCreateWithPriority(&handle, CU_STREAM_NON_BLOCKING,
                                                   rank == priority::high ? highest : lowest),
                  "make a stream"));
  return std::unique_ptr<stream>{std::make_unique<cuda_stream>(owner, gpu, kernels, handle)};
}

result<std::shared_ptr<event>> record_event(const context& gpu, CUstream queue) {
  const context::entered cuda{gpu};
  CUevent handle = nullptr;
  TOWPATH_CHECK(
      cuda->check(cuda->cuEventCreate(&handle, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC),
                  "make an event"));
  std::shared_ptr<event> made = std::make_shared<cuda_event>(gpu, handle);
  TOWPATH_CHECK(cuda->check(cuda->cuEventRecord(handle, queue), "record an event"));
  return made;
}

} // namespace towpath::gpu::cuda
