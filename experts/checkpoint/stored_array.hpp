#pragma once

#include <towpath/experts/checkpoint/matrix_source.hpp>

namespace towpath::detail::experts {

/// A tensor, seen as an array of [rows, columns] for each of its experts.
struct stored_array {
  stored_tensor tensor;
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::size_t element_bytes = 0;
  /// Whether it is stored as [columns, rows].
  bool transposed = false;

  /// Gives whole rows, of which at least the range's columns are filled in.
  status read(const row_range& range, byte_buffer& into) const;

  /// For floats of any width. Bytes stand for powers of two.
  status read(const row_range& range, std::vector<float>& into) const;

  /// For floats: the narrowest of `f32`, `f16` and `bf16` that holds them.
  weight_format float_format() const;
};

inline auto bias_reader(stored_array biases) {
  return [biases = std::move(biases)](const row_range& range, std::vector<float>& into) {
    return biases.read(range, into);
  };
}

/// One scale for each block of a matrix.
struct scale_grid {
  stored_array scales;
  std::size_t block_rows = 1;
  std::size_t groups_per_scale = 1;

  /// Gives each row's scales.
  status read(const row_range& range, std::vector<float>& into) const;
};

/// Finds the tensors that make up one matrix, and checks their dtypes and shapes.
class tensor_finder {
public:
  using dtypes = std::vector<std::string>;

  tensor_finder(const tensor_directory& tensors, const model_config& model,
                const matrix_layout& layout)
      : tensors_(tensors), model_(model), layout_(layout) {}

  const tensor_directory& tensors() const { return tensors_; }
  const matrix_layout& layout() const { return layout_; }
  const quantisation_config& quantisation() const { return model_.quantisation; }

  /// Those that it has found.
  const std::vector<stored_tensor>& found() const { return found_; }

  /// The name of a tensor of the same module as the matrix.
  std::string beside(std::string_view leaf) const;

  /// A tensor's shape for one expert.
  result<std::vector<std::int64_t>> axes_of(const std::string& name) const;

  /// `axes` are those of one expert, as they are stored. Any after the second count as columns.
  result<stored_array> find(const std::string& name, const std::vector<std::int64_t>& axes,
                            const dtypes& types, bool transposed = false);

  /// Takes the first of `blocks` that fits the scales' shape, or else the block that the shape
  /// implies, as for one scale a tensor or a row.
  result<scale_grid> find_scales(const std::string& name, const std::vector<block_size>& blocks,
                                 const dtypes& types, bool transposed = false);

private:
  const tensor_directory& tensors_;
  const model_config& model_;
  const matrix_layout& layout_;
  std::vector<stored_tensor> found_;
};

/// Sizes as those of a tensor's axes.
template <class... Sizes>
std::vector<std::int64_t> axes(Sizes... sizes) {
  return {static_cast<std::int64_t>(sizes)...};
}

/// Gives a byte to each of the codes of `bits` bits that `packed` holds, the lowest first. They are
/// the same number for each of `rows` rows, of which the first `columns` are kept.
void spread_codes(const byte_buffer& packed, std::size_t bits, std::size_t rows,
                  std::size_t columns, byte_buffer& into);

} // namespace towpath::detail::experts
