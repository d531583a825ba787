#pragma once

// Internal. It is installed only because the transport interface includes it.

#include <towpath/core/backend_registry.hpp>
#include <towpath/core/copy/copy_kernel.hpp>
#include <towpath/core/strided_copy.hpp>

namespace towpath {

/// Threads take a large copy in pieces of about this size, and notice a stop between pieces.
inline constexpr std::size_t copy_piece_bytes = std::size_t{512} << 10U;

/// How far ahead a kernel prefetches in memory that has no gaps.
inline constexpr std::ptrdiff_t prefetch_distance = 4096;

/// How one copy runs.
struct copy_plan {
  copy_kernel kernel;
  unsigned threads;
};

/// The kernels of the "copy" backend that this thread's choice leads to.
result<copy_kernels> select_copy_kernels();

copy_plan plan_copy(const copy_kernels& kernels, std::size_t bytes,
                    const copy_options& options = {});

/// `strided_copy`, for tensors that are known to match.
void run_strided_copy(const tensor_view& destination, const tensor_view& source,
                      const copy_plan& plan);

/// The built-in backends of the kind "copy".
std::vector<backend> copy_backends();

} // namespace towpath
