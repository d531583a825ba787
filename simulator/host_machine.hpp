#pragma once

#include <towpath/core/gpu/device.hpp>

#include <array>
#include <map>

namespace towpath::simulator {

/// Runs a GPU's kernels on the CPU, a lane after another.
struct host_machine {
  /// No address of the CPU's has this bit.
  static constexpr gpu::address gpu_bit = gpu::address{1} << 55U;

  struct illegal_address {};

  /// By first address, the ends of the pinned ranges. Set while work runs.
  static inline thread_local const std::map<gpu::address, gpu::address>* pinned = nullptr;

  /// What kernels on this thread have read and written in pinned memory.
  static inline thread_local std::size_t bus_bytes = 0;

  static std::byte* reach(gpu::address where, std::size_t size) {
    if ((where & gpu_bit) != 0 || size == 0)
      return gpu::pointer_to(where & ~gpu_bit);
    const auto after = pinned->upper_bound(where);
    if (after == pinned->begin() || where + size > std::prev(after)->second)
      throw illegal_address{};
    return gpu::pointer_to(where);
  }

  template <class T>
  static T* at(gpu::address where) {
    if (where % alignof(T) != 0)
      throw illegal_address{};
    bus_bytes += (where & gpu_bit) == 0 ? sizeof(T) : 0;
    return reinterpret_cast<T*>(reach(where, sizeof(T)));
  }

  template <class Work>
  static void each_lane(Work work) {
    for (auto lane = gpu::warp_lanes; lane-- > 0;)
      work(lane);
  }

  /// In the order of a GPU's shuffles.
  template <class Work>
  static auto sum_of_lanes(Work work) {
    std::array<decltype(work(0)), gpu::warp_lanes> sums;
    each_lane([&](std::uint32_t lane) { sums[lane] = work(lane); });
    for (auto distance = gpu::warp_lanes / 2; distance > 0; distance /= 2)
      for (std::uint32_t lane = 0; lane < distance; ++lane)
        for (std::size_t word = 0; word < std::size(sums[0].words); ++word)
          sums[lane].words[word] += sums[lane + distance].words[word];
    return sums[0];
  }

  template <class T>
  using per_lane = std::array<T, gpu::warp_lanes>;

  static void add_across(per_lane<std::uint64_t>& values, std::uint32_t distance) {
    const auto before = values;
    each_lane([&](std::uint32_t lane) { values[lane] += before[lane ^ distance]; });
  }

  static bool leads() { return true; }
  static void add(gpu::address where, std::uint64_t value) { *at<std::uint64_t>(where) += value; }

  /// Last item first, since none may count on another.
  static void run(const gpu::job& work) {
    std::visit(
        [](const auto& each) {
          for (auto item = each.items(); item-- > 0;)
            each.template run<host_machine>(item);
        },
        work);
  }

  static void run(const gpu::matrix_product& product) {
    const auto value = [](gpu::address matrix, std::uint64_t index) {
      return gpu::widen_bf16(gpu::load<host_machine, std::uint16_t>(matrix, index));
    };
    if ((product.weights | product.in | product.out) % 16 +
            (product.inputs | product.outputs) % 8 !=
        0)
      throw illegal_address{};
    for (std::uint64_t at = 0; at < std::uint64_t{product.rows} * product.outputs; ++at) {
      float sum = 0;
      for (std::uint64_t input = 0; input < product.inputs; ++input)
        sum += value(product.weights, at % product.outputs * product.inputs + input) *
               value(product.in, at / product.outputs * product.inputs + input);
      gpu::store<host_machine>(product.out, at, sum);
    }
  }
};

} // namespace towpath::simulator
