#include <towpath/core/gpu/expert_jobs.hpp>
#include <towpath/core/gpu/strided_job.hpp>
#include <towpath/core/gpu/tile_job.hpp>

#include <string_view>

namespace towpath::gpu {
namespace {

struct cuda_machine {
  template <class T>
  __device__ static T* at(address where) {
    return reinterpret_cast<T*>(where);
  }

  template <class Work>
  __device__ static void each_lane(Work work) {
    work(threadIdx.x % warp_lanes);
  }

  template <class Work>
  __device__ static auto sum_of_lanes(Work work) {
    auto sums = work(threadIdx.x % warp_lanes);
    TOWPATH_UNROLL
    for (auto& word : sums.words)
      for (int distance = warp_lanes / 2; distance > 0; distance /= 2)
        word += __shfl_xor_sync(0xffffffffU, word, distance);
    return sums;
  }

  /// A thread is a lane, and has only its own value.
  template <class T>
  struct per_lane {
    T mine;
    __device__ T& operator[](std::uint32_t) { return mine; }
  };

  __device__ static void add_across(per_lane<std::uint64_t>& values, int distance) {
    values.mine += __shfl_xor_sync(0xffffffffU, values.mine, distance);
  }

  __device__ static bool leads() { return threadIdx.x % warp_lanes == 0; }

  __device__ static void add(address where, std::uint64_t value) {
    atomicAdd(at<unsigned long long>(where), value);
  }
};

/// Blocks are whole warps, so all lanes of one take the same items.
template <class Job>
__device__ void run_items(const Job& work, std::uint64_t items) {
  const auto warps = gridDim.x * blockDim.x / warp_lanes;
  for (std::uint64_t item = (blockIdx.x * blockDim.x + threadIdx.x) / warp_lanes; item < items;
       item += warps)
    work.template run<cuda_machine>(item);
}

} // namespace

// Each is named by its job's `kernel`.
#define TOWPATH_DEFINE_KERNEL(name, Job)                                                           \
  static_assert(std::string_view{Job::kernel} == #name);                                           \
  extern "C" __global__ void __launch_bounds__(warps_per_block<Job>* warp_lanes, 1)                \
      name(const __grid_constant__ Job work, std::uint64_t items) {                                \
    run_items(work, items);                                                                        \
  }

TOWPATH_DEFINE_KERNEL(copy_strided, strided_job)
TOWPATH_DEFINE_KERNEL(move_tiles, tile_job)
TOWPATH_DEFINE_KERNEL(stream_rows, streaming_job)
TOWPATH_DEFINE_KERNEL(activate, activation_job)
TOWPATH_DEFINE_KERNEL(round_rows, rounding_job)
TOWPATH_DEFINE_KERNEL(combine, combining_job)

} // namespace towpath::gpu
