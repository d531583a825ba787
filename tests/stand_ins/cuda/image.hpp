#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace towpath::stand_in {

/// What nvcc has recorded about a kernel.
struct kernel_facts {
  /// By their positions.
  std::map<unsigned, std::size_t> parameter_sizes;
  /// Of a block, by `__launch_bounds__`.
  std::uint64_t max_threads = 1024;
};

/// The kernels that a fatbin has in machine code for the stand-in's GPUs, by name.
std::map<std::string, kernel_facts> read_image(const void* image);

} // namespace towpath::stand_in
