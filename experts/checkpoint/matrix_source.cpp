#include <towpath/experts/checkpoint/matrix_source.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/tensor_view.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/experts/limits.hpp>
#include <towpath/experts/weights/floats.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

using sizes = std::vector<std::int64_t>;

constexpr std::size_t slab_bytes = 2 * mib;

/// The dtypes that experts are stored in. U8 holds MXFP4. It and F8_E8M0 also hold scales,
/// as powers of two.
struct stored_type {
  std::string_view name;
  dtype element;
  weight_format format;
};

constexpr std::array<stored_type, 6> stored_types{{{"F32", dtype::f32, weight_format::f32},
                                                   {"F16", dtype::f16, weight_format::f16},
                                                   {"BF16", dtype::bf16, weight_format::bf16},
                                                   {"F8_E4M3", dtype::f8_e4m3, weight_format::fp8},
                                                   {"U8", dtype::u8, weight_format::mxfp4},
                                                   {"F8_E8M0", dtype::u8, weight_format::mxfp4}}};

const stored_type* type_of(const stored_tensor& tensor) {
  const auto* found = std::ranges::find(stored_types, tensor.type, &stored_type::name);
  return found == stored_types.end() ? nullptr : found;
}

result<stored_tensor> find_checked(const tensor_directory& tensors, const std::string& name,
                                   const sizes& shape, const std::vector<std::string>& types) {
  TOWPATH_TRY(tensor, tensors.find(name));
  if (std::ranges::count(types, tensor.type) == 0)
    return tensor.blame(
        fmt::format("its dtype is {}, not one of {}", quote(tensor.type), join(types)));
  if (tensor.shape != shape)
    return tensor.blame(fmt::format("its shape is {}, but config.json needs {}",
                                    format_shape(tensor.shape), format_shape(shape)));
  auto bytes = size_of(type_of(tensor)->element);
  for (const auto size : shape)
    bytes *= size;
  if (tensor.bytes != bytes)
    return tensor.blame(
        fmt::format("it has {} bytes, but its shape needs {}", tensor.bytes, bytes));
  return std::move(tensor);
}

/// Finds the scales of an FP8 matrix. Where their shape does not fit the block of config.json,
/// transformers takes the block from the shape, as for one scale a tensor or a row.
status find_fp8_scales(matrix_source& matrix, const tensor_directory& tensors,
                       const model_config& model, const std::string& name) {
  const auto other_name = name.substr(0, name.rfind('.')) + ".scale";
  const auto& scales_name = tensors.contains(other_name) ? other_name : name + "_scale_inv";
  TOWPATH_TRY(stored, tensors.find(scales_name));
  const auto grid = [&matrix] {
    return sizes{static_cast<std::int64_t>(divide_up(matrix.stored_rows, matrix.fp8_block[0])),
                 static_cast<std::int64_t>(divide_up(matrix.inputs, matrix.fp8_block[1]))};
  };
  sizes shape(matrix.stacked == stacking::axis ? 1 : 0, model.experts_per_layer);
  auto found = stored.shape;
  found.erase(found.begin(), found.begin() + std::min(std::ssize(shape), std::ssize(found)));
  const bool is_scalar = found.empty() || found == sizes{1};
  const auto given = is_scalar ? sizes{1, 1} : found;
  if (given != grid() && given.size() == 2 && given[0] != 0 && given[1] != 0 &&
      matrix.stored_rows % given[0] == 0 && (given[1] == 1 || matrix.inputs % given[1] == 0) &&
      (given[1] == 1 || matrix.inputs / given[1] % group_inputs == 0))
    matrix.fp8_block = {static_cast<std::uint32_t>(matrix.stored_rows / given[0]),
                        given[1] == 1 ? max_width
                                      : static_cast<std::uint32_t>(matrix.inputs / given[1])};
  const auto rest = is_scalar ? found : grid();
  shape.insert(shape.end(), rest.begin(), rest.end());
  TOWPATH_TRY(scales,
              find_checked(tensors, scales_name, shape, {"F32", "F16", "BF16", "F8_E8M0", "U8"}));
  matrix.scales = std::move(scales);
  return {};
}

/// Some quantisations keep a matrix as floats, which mean something else by the tensors beside it.
status check_is_plain(const stored_tensor& values, const tensor_directory& tensors,
                      const model_config& model) {
  const auto& name = values.name;
  auto beside = tensors.first_under(name + "_scale");
  if (beside.empty() && !model.quantisation.name.empty() && model.quantisation.name != "fp8" &&
      name.ends_with(".weight"))
    beside = tensors.first_under(name.substr(0, name.rfind('.') + 1), name);
  if (beside.empty())
    return {};
  return values.blame(
      fmt::format("it is {}, but has {} beside it", values.type, printable(beside)));
}

/// Finds the tensors of a matrix whose other fields are set.
result<matrix_source> complete(matrix_source matrix, const tensor_directory& tensors,
                               const model_config& model, const std::string& name) {
  const std::vector<std::string> floats{"F32", "F16", "BF16"};
  const auto find = [&](const std::string& full, std::initializer_list<std::size_t> axes,
                        const std::vector<std::string>& types) {
    sizes shape(matrix.stacked == stacking::axis ? 1 : 0, model.experts_per_layer);
    shape.insert(shape.end(), axes.begin(), axes.end());
    shape[0] *= matrix.stacked == stacking::flat ? model.experts_per_layer : 1;
    return find_checked(tensors, full, shape, types);
  };
  const auto rows = matrix.stored_rows;
  const auto groups = divide_up(matrix.inputs, group_inputs);
  const bool in_blocks = tensors.contains(name + "_blocks");
  matrix.transposed = matrix.transposed && !in_blocks;
  TOWPATH_TRY(values, in_blocks ? find(name + "_blocks", {rows, groups, group_inputs / 2}, {"U8"})
                      : matrix.transposed
                          ? find(name, {matrix.inputs, rows}, floats)
                          : find(name, {rows, matrix.inputs}, {"F32", "F16", "BF16", "F8_E4M3"}));
  if (in_blocks && matrix.inputs % group_inputs != 0)
    return values.blame("MXFP4 needs rows that are a multiple of 32");
  matrix.format = type_of(values)->format;
  matrix.values = std::move(values);
  matrix.fp8_block = model.quantisation.fp8_block;
  if (in_blocks) {
    TOWPATH_TRY(scales, find(name + "_scales", {rows, groups}, {"U8"}));
    matrix.scales = std::move(scales);
  } else {
    TOWPATH_CHECK(matrix.format == weight_format::fp8
                      ? find_fp8_scales(matrix, tensors, model, name)
                      : check_is_plain(matrix.values, tensors, model));
  }
  if (!matrix.bias_name.empty()) {
    TOWPATH_TRY(bias, find(matrix.bias_name, {rows}, floats));
    matrix.bias = std::move(bias);
  }
  return matrix;
}

status read_floats(const stored_tensor& tensor, std::size_t first, std::vector<float>& into) {
  const auto type = type_of(tensor)->element;
  byte_buffer bytes(into.size() * size_of(type));
  TOWPATH_CHECK(tensor.read(first * size_of(type), bytes));
  if (type == dtype::u8)
    std::ranges::transform(bytes, into.begin(), [](std::byte power) {
      return std::ldexp(1.0F, std::to_integer<int>(power) - 127);
    });
  else
    widen(bytes.data(), type, into);
  return {};
}

/// Reads rows `[first, first + count)` of a transposed matrix into `into`, one after another.
status read_transposed(const matrix_source& matrix, std::size_t expert, std::size_t first,
                       std::size_t count, std::size_t columns, std::size_t element,
                       byte_buffer& into) {
  byte_buffer line(count * element);
  for (std::size_t column = 0; column < columns; ++column) {
    TOWPATH_CHECK(matrix.values.read(
        ((expert * matrix.inputs + column) * matrix.stored_rows + first) * element, line));
    for (std::size_t row = 0; row < count; row += matrix.step)
      std::copy_n(&line[row * element], element, &into[(row * matrix.inputs + column) * element]);
  }
  return {};
}

} // namespace

result<expert_source> locate(const tensor_directory& tensors, const model_config& model,
                             expert_id id) {
  TOWPATH_TRY(layouts, layout_of(tensors, model, id));
  expert_source found;
  for (const auto& layout : layouts) {
    TOWPATH_TRY(whole, complete({layout}, tensors, model, layout.name));
    found.push_back(std::move(whole));
  }
  return found;
}

status matrix_source::read(std::size_t expert, std::size_t rows, std::size_t columns,
                           const row_visitor& visit) const {
  expert = stacked == stacking::none ? 0 : expert;
  const bool in_blocks = format == weight_format::mxfp4;
  const auto element = size_of(type_of(values)->element);
  const auto row_bytes = in_blocks ? inputs / 2 : inputs * element;
  const auto scales_per_row = divide_up(inputs, in_blocks ? group_inputs : fp8_block[1]);
  const auto slab_rows = std::max<std::size_t>(slab_bytes / row_bytes / step, 1);
  byte_buffer slab;
  byte_buffer powers;
  std::vector<float> factors;
  std::vector<float> biases;
  for (std::size_t begin = 0; begin < rows; begin += slab_rows) {
    const auto count = (std::min(slab_rows, rows - begin) - 1) * step + 1;
    const auto top = first + begin * step;
    const auto in_tensor = expert * stored_rows + top;
    slab.resize(count * row_bytes);
    TOWPATH_CHECK(transposed ? read_transposed(*this, expert, top, count, columns, element, slab)
                             : values.read(in_tensor * row_bytes, slab));
    biases.resize(count);
    if (bias)
      TOWPATH_CHECK(read_floats(*bias, in_tensor, biases));
    const auto top_block = top / fp8_block[0];
    if (in_blocks) {
      powers.resize(count * scales_per_row);
      TOWPATH_CHECK(scales->read(in_tensor * scales_per_row, powers));
    } else if (scales) {
      factors.resize(((top + count - 1) / fp8_block[0] - top_block + 1) * scales_per_row);
      TOWPATH_CHECK(read_floats(
          *scales, (expert * divide_up(stored_rows, fp8_block[0]) + top_block) * scales_per_row,
          factors));
    }
    for (std::size_t row = 0; row < count; row += step) {
      source_row next{format, inputs, &slab[row * row_bytes], nullptr, fp8_block[1] / group_inputs};
      if (in_blocks)
        next.scales = &powers[row * scales_per_row];
      else if (scales)
        next.scales = reinterpret_cast<const std::byte*>(
            &factors[((top + row) / fp8_block[0] - top_block) * scales_per_row]);
      visit(begin + row / step, next, biases[row]);
    }
  }
  for (const auto* tensor : {&values, scales ? &*scales : &values, bias ? &*bias : &values})
    if (tensor->file->has_changed && tensor->file->has_changed())
      return tensor->blame("the file has been written to since it was opened, and its experts may "
                           "now be another model's; restart the host");
  return {};
}

} // namespace towpath::detail::experts
