#include <towpath/core/gpu/cuda/stream.hpp>

#include <towpath/core/gpu/cuda/libraries.hpp>
#include <towpath/core/units.hpp>

// From kernel_image.s.
extern "C" const char towpath_gpu_kernels[];

namespace towpath::gpu::cuda {
namespace {

constexpr unsigned warps_per_block = 8;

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
    return cuda->check(cuda->cuEventSynchronize(handle_), "finish its work");
  }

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

  status launch(const job& work) override {
    return std::visit([&](auto each) { return launch(each, kernels_[work.index()]); }, work);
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

  status drain() override {
    const context::entered cuda{gpu_};
    return cuda->check(cuda->cuStreamSynchronize(handle_), "finish its work");
  }

private:
  template <class Job>
  status launch(Job& work, CUfunction kernel) {
    std::uint64_t items = work.items();
    if (items == 0)
      return {};
    const auto blocks = divide_up(std::min<std::uint64_t>(items, Job::max_warps), warps_per_block);
    std::array<void*, 2> arguments{&work, &items};
    const context::entered cuda{gpu_};
    return cuda->check(cuda->cuLaunchKernel(kernel, static_cast<unsigned>(blocks), 1, 1,
                                            warps_per_block * warp_lanes, 1, 1, 0, handle_,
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
                                            const kernel_table& kernels) {
  const context::entered cuda{gpu};
  // With the highest priority, our few blocks need not wait behind an engine's many.
  int highest = 0;
  cuda->cuCtxGetStreamPriorityRange(nullptr, &highest);
  CUstream handle = nullptr;
  TOWPATH_CHECK(cuda->check(
      cuda->cuStreamCreateWithPriority(&handle, CU_STREAM_NON_BLOCKING, highest), "make a stream"));
  return std::unique_ptr<stream>{std::make_unique<cuda_stream>(owner, gpu, kernels, handle)};
}

result<std::shared_ptr<event>> record_event(const context& gpu, CUstream queue) {
  const context::entered cuda{gpu};
  CUevent handle = nullptr;
  TOWPATH_CHECK(
      cuda->check(cuda->cuEventCreate(&handle, CU_EVENT_DISABLE_TIMING), "make an event"));
  std::shared_ptr<event> made = std::make_shared<cuda_event>(gpu, handle);
  TOWPATH_CHECK(cuda->check(cuda->cuEventRecord(handle, queue), "record an event"));
  return made;
}

} // namespace towpath::gpu::cuda
