// A launch is checked against the image that nvcc has made, and then runs the kernel's source.

#include "image.hpp"
#include "streams.hpp"

#include <towpath/simulator/host_machine.hpp>

struct CUmod_st {
  CUcontext owner;
  std::map<std::string, towpath::stand_in::kernel_facts> kernels;
};

struct CUfunc_st {
  CUcontext owner;
  std::string name;
  towpath::stand_in::kernel_facts facts;
};

namespace towpath::stand_in {
namespace {

constexpr unsigned max_shared_bytes = 48 * 1024;

auto& modules = *new handle_table<CUmod_st>;
auto& functions = *new handle_table<CUfunc_st>;

/// The double's lanes, with the driver's memory.
struct checked_machine : simulator::host_machine {
  static inline memory_view* memory = nullptr;

  template <class T>
  static T* at(address where) {
    require(where % alignof(T) == 0, CUDA_ERROR_MISALIGNED_ADDRESS, "an address is not aligned");
    return reinterpret_cast<T*>(memory->reach(where, sizeof(T)));
  }

  static void add(address where, std::uint64_t value) { *at<std::uint64_t>(where) += value; }
};

/// Copies the arguments now, as the driver does.
template <class Job>
work bind(const kernel_facts& facts, void** arguments) {
  Job job;
  std::uint64_t items = 0;
  require(facts.parameter_sizes ==
              decltype(facts.parameter_sizes){{0, sizeof job}, {1, sizeof items}},
          CUDA_ERROR_INVALID_IMAGE, "nvcc and the host's compiler disagree on the arguments");
  std::memcpy(&job, arguments[0], sizeof job);
  std::memcpy(&items, arguments[1], sizeof items);
  return [job, items](memory_view& memory) {
    checked_machine::memory = &memory;
    for (auto item = items; item-- > 0;)
      job.template run<checked_machine>(item);
    return true;
  };
}

template <class... Jobs>
work bind_by_name(const CUfunc_st& kernel, void** arguments, const std::variant<Jobs...>*) {
  work bound;
  const bool found =
      ((kernel.name == Jobs::kernel && (bound = bind<Jobs>(kernel.facts, arguments))) || ...);
  require(found, CUDA_ERROR_NOT_FOUND, "no job has this kernel's source");
  return bound;
}

} // namespace
} // namespace towpath::stand_in

using namespace towpath;
using namespace towpath::stand_in;

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call(__func__, needs::context, [&] {
    check_unsafe_call();
    *module = modules.add({current_context(), read_image(image)});
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return call(__func__, needs::context, [&] {
    const auto module = modules.at(handle);
    require(module->kernels.contains(name), CUDA_ERROR_NOT_FOUND, "the image has no such kernel");
    *function = functions.add({module->owner, name, module->kernels.at(name)});
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream handle, void** arguments, void** extra) {
  return call(__func__, needs::context, [&] {
    const auto kernel = functions.at(function);
    const auto stream = stream_at(handle);
    require(kernel->owner == current_context() && stream->owner == current_context(),
            CUDA_ERROR_INVALID_HANDLE, "the kernel or the stream is of another context");
    require(arguments != nullptr && extra == nullptr, CUDA_ERROR_INVALID_VALUE,
            "the arguments must be in `kernelParams` alone");
    require(grid_x != 0 && grid_x <= INT32_MAX && block_x != 0 &&
                block_x <= kernel->facts.max_threads && shared_bytes <= max_shared_bytes,
            CUDA_ERROR_INVALID_VALUE, "the grid, the block or the shared memory is out of range");
    // A GPU would run such a launch, and compute nonsense.
    require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 &&
                block_x % gpu::warp_lanes == 0,
            CUDA_ERROR_INVALID_VALUE, "Towpath's kernels take one dimension, in whole warps");
    enqueue(*stream, bind_by_name(*kernel, arguments, static_cast<const gpu::job*>(nullptr)));
  });
}
