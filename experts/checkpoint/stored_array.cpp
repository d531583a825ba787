#include <towpath/experts/checkpoint/stored_array.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/tensor_view.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/limits.hpp>
#include <towpath/experts/weights/floats.hpp>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace towpath::detail::experts {
namespace {

std::size_t element_bytes_of(const std::string& type) {
  return type.ends_with("32") ? 4 : type.ends_with("16") ? 2 : 1;
}

template <std::size_t Size>
void transpose(const byte_buffer& from, std::size_t rows, std::size_t columns,
               std::size_t row_length, std::byte* to) {
  // So many columns at a time keep what is read in the cache.
  constexpr std::size_t step = 64;
  for (std::size_t first = 0; first < columns; first += step)
    for (std::size_t row = 0; row < rows; ++row)
      for (auto column = first; column < std::min(columns, first + step); ++column)
        std::memcpy(to + (row * row_length + column) * Size, &from[(column * rows + row) * Size],
                    Size);
}

} // namespace

status stored_array::read(const row_range& range, byte_buffer& into) const {
  const auto start = range.expert * rows * columns;
  into.resize(range.count * columns * element_bytes);
  if (!transposed)
    return tensor.read((start + range.top * columns) * element_bytes, into);
  const auto wanted = std::min(range.columns, columns);
  byte_buffer lines(wanted * range.count * element_bytes);
  const auto run = range.count == rows ? wanted : 1;
  for (std::size_t column = 0; column < wanted; column += run)
    TOWPATH_CHECK(tensor.read((start + column * rows + range.top) * element_bytes,
                              std::span{lines}.subspan(column * range.count * element_bytes,
                                                       run * range.count * element_bytes)));
  (element_bytes == 4   ? transpose<4>
   : element_bytes == 2 ? transpose<2>
                        : transpose<1>)(lines, range.count, wanted, columns, into.data());
  return {};
}

status stored_array::read(const row_range& range, std::vector<float>& into) const {
  byte_buffer bytes;
  TOWPATH_CHECK(read(range, bytes));
  into.resize(range.count * columns);
  if (element_bytes == 1)
    std::ranges::transform(bytes, into.begin(), [](std::byte power) {
      return std::ldexp(1.0F, std::to_integer<int>(power) - 127);
    });
  else
    widen(bytes.data(), dtype_of(float_format()), into);
  return {};
}

weight_format stored_array::float_format() const {
  return tensor.type == "F32"   ? weight_format::f32
         : tensor.type == "F16" ? weight_format::f16
                                : weight_format::bf16;
}

status scale_grid::read(const row_range& range, std::vector<float>& into) const {
  const auto top = range.top / block_rows;
  std::vector<float> blocks;
  TOWPATH_CHECK(
      scales.read({range.expert, top, (range.top + range.count - 1) / block_rows - top + 1,
                   divide_up(range.columns, groups_per_scale * group_inputs)},
                  blocks));
  into.resize(range.count * scales.columns);
  for (std::size_t row = 0; row < range.count; ++row)
    std::copy_n(&blocks[((range.top + row) / block_rows - top) * scales.columns], scales.columns,
                &into[row * scales.columns]);
  return {};
}

std::string tensor_finder::beside(std::string_view leaf) const {
  return layout_.name.substr(0, layout_.name.rfind('.') + 1).append(leaf);
}

result<std::vector<std::int64_t>> tensor_finder::axes_of(const std::string& name) const {
  TOWPATH_TRY(tensor, tensors_.find(name));
  auto& shape = tensor.shape;
  if (!shape.empty() && layout_.stacked == stacking::axis)
    shape.erase(shape.begin());
  else if (!shape.empty() && layout_.stacked == stacking::flat)
    shape[0] /= model_.experts_per_layer;
  return std::move(shape);
}

result<stored_array> tensor_finder::find(const std::string& name,
                                         const std::vector<std::int64_t>& axes, const dtypes& types,
                                         bool transposed) {
  TOWPATH_TRY(tensor, tensors_.find(name));
  if (std::ranges::count(types, tensor.type) == 0)
    return tensor.blame(
        fmt::format("its dtype is {}, not one of {}", quote(tensor.type), join(types)));
  auto shape = axes;
  if (layout_.stacked == stacking::flat && !shape.empty())
    shape[0] *= model_.experts_per_layer;
  else if (layout_.stacked != stacking::none)
    shape.insert(shape.begin(), model_.experts_per_layer);
  if (tensor.shape != shape)
    return tensor.blame(fmt::format("its shape is {}, but config.json needs {}",
                                    format_shape(tensor.shape), format_shape(shape)));
  const auto product = [](const auto& sizes) {
    return std::accumulate(sizes.begin(), sizes.end(), std::size_t{1}, std::multiplies{});
  };
  const auto element_bytes = element_bytes_of(tensor.type);
  if (const auto bytes = product(shape) * element_bytes; tensor.bytes != bytes)
    return tensor.blame(
        fmt::format("it has {} bytes, but its shape needs {}", tensor.bytes, bytes));
  const std::size_t first = axes.empty() ? 1 : axes[0];
  const auto rest = product(axes) / first;
  found_.push_back(tensor);
  return stored_array{std::move(tensor), transposed ? rest : first, transposed ? first : rest,
                      element_bytes, transposed};
}

result<scale_grid> tensor_finder::find_scales(const std::string& name,
                                              const std::vector<block_size>& blocks,
                                              const dtypes& types, bool transposed) {
  TOWPATH_TRY(stored, axes_of(name));
  const bool is_scalar = stored.empty() || stored == axes(1);
  auto given = is_scalar ? axes(1, 1) : stored;
  if (transposed)
    std::ranges::reverse(given);
  const auto rows = layout_.stored_rows;
  const auto inputs = layout_.inputs;
  const auto grid_of = [&](block_size block) {
    return axes(divide_up(rows, block[0]), divide_up(inputs, block[1]));
  };
  const auto fitting = std::ranges::find(blocks, given, grid_of);
  auto block = fitting != blocks.end() ? *fitting
               : blocks.empty()        ? block_size{1, max_width}
                                       : blocks[0];
  if (fitting == blocks.end() && given.size() == 2 && given[0] != 0 && given[1] != 0 &&
      rows % given[0] == 0 && inputs % given[1] == 0)
    block = {rows / given[0], given[1] == 1 ? max_width : inputs / given[1]};
  auto wanted = grid_of(block);
  if (transposed)
    std::ranges::reverse(wanted);
  TOWPATH_TRY(scales,
              find(name, is_scalar && wanted == given ? stored : wanted, types, transposed));
  if (block[1] % group_inputs != 0)
    return scales.tensor.blame(fmt::format(
        "it has a scale for each {} inputs, which is no multiple of {}", block[1], group_inputs));
  return scale_grid{std::move(scales), block[0], block[1] / group_inputs};
}

void spread_codes(const byte_buffer& packed, std::size_t bits, std::size_t rows,
                  std::size_t columns, byte_buffer& into) {
  into.resize(rows * columns);
  for (std::size_t row = 0; row < rows; ++row) {
    const auto* from = &packed[packed.size() / rows * row];
    auto* to = &into[row * columns];
    if (bits == 8) {
      std::copy_n(from, columns, to);
      continue;
    }
    for (std::size_t at = 0; at < columns / 2; ++at) {
      to[2 * at] = from[at] & std::byte{15};
      to[2 * at + 1] = from[at] >> 4U;
    }
    if (columns % 2 != 0)
      to[columns - 1] = from[columns / 2] & std::byte{15};
  }
}

} // namespace towpath::detail::experts
