#pragma once

#include <cstdint>
#include <cstring>

// What the kernels are written in. Each is a job with `items()` and `run<Machine>(item)`, where one
// warp takes an item. nvcc compiles it for a GPU, and the tests run the same code on the CPU.
//
// A `Machine` has `at<T>(address)`, `each_lane(work)`, `sum_of_lanes(work)`, `leads()`, which is
// true for one lane, and the atomic `add(address, value)`. A `per_lane<T>` holds a value for each
// lane, and `add_across(values, distance)` adds to each the value of lane `lane ^ distance`.
#if defined(__CUDACC__)
#define TOWPATH_KERNEL __device__
#define TOWPATH_UNROLL _Pragma("unroll")
#else
#define TOWPATH_KERNEL
#define TOWPATH_UNROLL
#endif

namespace towpath::gpu {

inline constexpr std::uint32_t warp_lanes = 32;

template <class Job>
inline constexpr std::uint32_t warps_per_block = 8;

/// Of a GPU's memory or of pinned memory. The CPU follows neither.
using address = std::uint64_t;

/// The widest load and store.
struct alignas(16) two_words {
  std::uint64_t first;
  std::uint64_t second;
};

template <class Machine, class T>
TOWPATH_KERNEL T load(address array, std::uint64_t index = 0) {
  return *Machine::template at<T>(array + index * sizeof(T));
}

template <class Machine, class T>
TOWPATH_KERNEL void store(address array, std::uint64_t index, T value) {
  *Machine::template at<T>(array + index * sizeof(T)) = value;
}

/// `unit` is a power of two up to 16, to which both addresses are aligned.
template <class Machine>
TOWPATH_KERNEL void move_unit(address to, address from, std::uint32_t unit) {
  if (unit == 16)
    store<Machine>(to, 0, load<Machine, two_words>(from));
  else if (unit == 8)
    store<Machine>(to, 0, load<Machine, std::uint64_t>(from));
  else if (unit == 4)
    store<Machine>(to, 0, load<Machine, std::uint32_t>(from));
  else if (unit == 2)
    store<Machine>(to, 0, load<Machine, std::uint16_t>(from));
  else
    store<Machine>(to, 0, load<Machine, std::uint8_t>(from));
}

} // namespace towpath::gpu
