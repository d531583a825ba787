#pragma once

#include <towpath/core/copy/copy_kernel.hpp>
#include <towpath/core/gpu/access.hpp>
#include <towpath/experts/router/batch.hpp>

#include <array>

namespace towpath::detail::experts {

bool is_on_gpu(const token_batch& batch);

/// A batch with tensors on a GPU. Frames are written by the CPU, so the inputs are copied down, and
/// the hosts' rows go up, to be summed into `out` by one kernel.
class gpu_batch {
public:
  /// For a batch that has passed `validate_tensors`. Waits for the work on their streams.
  static result<std::unique_ptr<gpu_batch>> stage(const token_batch& given,
                                                  const gpu::stop_check& stopped);

  /// What the router works on, for as long as this lives.
  const token_batch& on_cpu() const { return staged_; }

private:
  status combine(std::size_t first_token, std::size_t count,
                 std::span<const std::byte* const> rows);

  gpu::access gpu_;
  copy_kernels kernels_{};
  tensor_view out_;
  token_batch staged_;
  std::array<byte_buffer, 4> buffers_;
};

} // namespace towpath::detail::experts
