#pragma once

#include <towpath/core/gpu/machine.hpp>

namespace towpath::gpu {

/// A tensor as a row-major stream of units. Axes go from the innermost out, with strides in bytes.
struct unit_stream {
  static constexpr std::uint32_t max_axes = 17;

  address start;
  std::uint32_t axes;
  std::uint64_t counts[max_axes];
  std::int64_t strides[max_axes];

  TOWPATH_KERNEL address address_of(std::uint64_t unit) const {
    auto found = start;
    for (std::uint32_t axis = 0; axis + 1 < axes; ++axis) {
      found += unit % counts[axis] * strides[axis];
      unit /= counts[axis];
    }
    return found + unit * strides[axes - 1];
  }
};

/// Copies units `first` up to `end` of one stream to the same units of another.
struct strided_job {
  static constexpr const char* kernel = "copy_strided";
  static constexpr std::uint32_t max_warps = 8192;
  static constexpr std::uint64_t units_per_item = std::uint64_t{4} * warp_lanes;

  unit_stream to;
  unit_stream from;
  std::uint64_t first;
  std::uint64_t end;
  std::uint32_t unit;

  std::uint64_t items() const { return (end - first + units_per_item - 1) / units_per_item; }

  template <class Machine>
  TOWPATH_KERNEL void run(std::uint64_t item) const {
    const auto begin = first + item * units_per_item;
    Machine::each_lane([&](std::uint32_t lane) {
      for (auto at = begin + lane; at < begin + units_per_item && at < end; at += warp_lanes)
        move_unit<Machine>(to.address_of(at), from.address_of(at), unit);
    });
  }
};

} // namespace towpath::gpu
