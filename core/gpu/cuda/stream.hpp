#pragma once

#include <towpath/core/gpu/cuda/driver.hpp>

#include <array>

namespace towpath::gpu::cuda {

/// The kernels, in the order of `job`'s types.
using kernel_table = std::array<CUfunction, std::variant_size_v<job>>;

result<kernel_table> load_kernels(const context& gpu);

result<std::unique_ptr<stream>> make_stream(device& owner, const context& gpu,
                                            const kernel_table& kernels, priority rank);

result<std::shared_ptr<event>> record_event(const context& gpu, CUstream queue);

} // namespace towpath::gpu::cuda
