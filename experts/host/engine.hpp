#pragma once

#include <towpath/core/dtype.hpp>
#include <towpath/core/os/thread_pool.hpp>
#include <towpath/experts/weights/expert.hpp>

#include <span>

namespace towpath::detail::experts {

/// One token through one expert.
struct row_order {
  const expert* weights;
  /// An index into the batch's tokens.
  std::uint32_t token;
  /// Takes `hidden` values of `row_type`.
  std::byte* out;
};

/// What an expert's rows are rounded to, for activations of `type`.
constexpr dtype row_type(dtype type) {
  return type == dtype::bf16 ? dtype::bf16 : dtype::f32;
}

/// Computes batches on threads of its own, one batch at a time. A row's bits depend on its token,
/// its expert and the kernel, and on nothing else.
class engine {
public:
  engine(const expert_shape& shape, const expert_kernel& kernel, unsigned threads)
      : shape_(shape), kernel_(kernel), pool_(kernel.on_gpu ? 1 : threads) {}

  /// Each token is `hidden` values of `type`.
  status run(dtype type, std::span<const std::byte* const> tokens, std::vector<row_order> rows);

private:
  struct chunk;
  struct wave;

  static constexpr std::size_t operand_formats = std::size(operand_group_bytes_of);

  /// What the kernel multiplies a matrix by, and what its rows are kept as until then.
  operand_format operand_for(const packed_matrix& matrix, dtype type) const;
  operand_format stored_operand_for(const packed_matrix& matrix, dtype type) const;

  status encode_tokens(dtype type, operand_format operand,
                       std::span<const std::byte* const> tokens);
  void run_wave(wave& work);
  void run_middle(dtype type, const chunk& rows, std::size_t first_band,
                  std::size_t last_band) const;
  void run_down(dtype type, const chunk& rows, std::size_t first_band, std::size_t last_band) const;

  expert_shape shape_;
  expert_kernel kernel_;
  thread_pool pool_;
  /// The encoded tokens in each format, and the encoded rows that go into the down matrices.
  std::array<mapping, operand_formats> inputs_;
  mapping middles_;
};

} // namespace towpath::detail::experts
