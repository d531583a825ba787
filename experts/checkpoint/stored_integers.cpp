// Matrices of integers, with a scale and perhaps a zero point for each group of inputs.

#include <towpath/experts/checkpoint/stored_formats.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace towpath::detail::experts {
namespace {

constexpr std::size_t word_bits = 32;

/// Fills in a byte for each code of some rows.
using code_reader = std::function<status(const row_range&, byte_buffer&)>;

/// How a format keeps the codes of neighbouring rows in one word.
enum class row_packing {
  plain,
  /// One has been taken from each, as from a single number.
  gptq_v1,
  /// The even rows come before the odd ones.
  awq,
};

/// The width of `count` codes that are packed into the words along one axis of a tensor.
result<std::size_t> bits_of(const tensor_finder& finder, const std::string& name, std::size_t axis,
                            std::size_t count) {
  TOWPATH_TRY(shape, finder.axes_of(name));
  TOWPATH_TRY(tensor, finder.tensors().find(name));
  const std::size_t words = shape.size() == 2 && tensor.type == "I32" ? shape[axis] : 0;
  for (const std::size_t bits : {4, 8, 1, 2, 3, 5, 6, 7}) {
    if (words != divide_up(count * bits, word_bits) && words != divide_up(count, word_bits / bits))
      continue;
    if (bits % 4 != 0)
      return tensor.blame(
          fmt::format("it has integers of {} bits, and a host takes those of 4 or 8", bits));
    return bits;
  }
  // Finding the tensor then says what is wrong with it.
  return std::size_t{4};
}

/// For words that hold the codes of neighbouring inputs.
code_reader packed_by_input(stored_array words, std::size_t bits, std::size_t inputs) {
  return [=, words = std::move(words)](row_range range, byte_buffer& into) -> status {
    range.columns = divide_up(range.columns * bits, word_bits);
    byte_buffer packed;
    TOWPATH_CHECK(words.read(range, packed));
    spread_codes(packed, bits, range.count, inputs, into);
    return {};
  };
}

/// For words that hold the codes of neighbouring rows.
code_reader packed_by_row(stored_array words, std::size_t bits, row_packing packing) {
  return [=, words = std::move(words)](const row_range& range, byte_buffer& into) -> status {
    const auto per_word = word_bits / bits;
    const auto top = range.top / per_word;
    byte_buffer packed;
    TOWPATH_CHECK(words.read(
        {range.expert, top, divide_up(range.top + range.count, per_word) - top, range.columns},
        packed));
    const std::uint32_t mask = (1U << bits) - 1;
    const auto added = packing == row_packing::gptq_v1 ? UINT32_MAX / mask : 0;
    into.resize(range.count * words.columns);
    for (std::size_t row = 0; row < range.count; ++row) {
      const auto number = (range.top + row) % per_word;
      const auto shift =
          bits * (packing == row_packing::awq ? number / 2 + number % 2 * per_word / 2 : number);
      const auto* from =
          &packed[((range.top + row) / per_word - top) * words.columns * sizeof mask];
      auto* to = &into[row * words.columns];
      for (std::size_t at = 0, count = words.columns; at < count; ++at) {
        std::uint32_t word = 0;
        std::memcpy(&word, from + at * sizeof word, sizeof word);
        to[at] = static_cast<std::byte>((word + added) >> shift & mask);
      }
    }
    return {};
  };
}

code_reader signed_bytes(stored_array bytes) {
  return [bytes = std::move(bytes)](const row_range& range, byte_buffer& into) -> status {
    TOWPATH_CHECK(bytes.read(range, into));
    for (auto& code : into)
      code ^= std::byte{0x80};
    return {};
  };
}

/// Quantising by activation order gives each input a group of its own choice. The result has the
/// inputs by their groups, and is empty if that is their usual order.
result<std::vector<std::uint32_t>> find_order(tensor_finder& finder, const std::string& name,
                                              const scale_grid& grid) {
  if (!finder.tensors().contains(name))
    return std::vector<std::uint32_t>{};
  const auto inputs = finder.layout().inputs;
  TOWPATH_TRY(stored, finder.find(name, axes(inputs), {"I32"}));
  if (finder.layout().stacked != stacking::none)
    return stored.tensor.blame("stacked experts cannot have an order of their inputs");
  std::vector<std::uint32_t> groups(inputs);
  TOWPATH_CHECK(stored.tensor.read(0, std::as_writable_bytes(std::span{groups})));
  std::vector<std::uint32_t> order(inputs);
  std::iota(order.begin(), order.end(), 0U);
  const bool is_usual = std::ranges::is_sorted(groups);
  if (!is_usual)
    std::ranges::stable_sort(order, {}, [&groups](auto input) { return groups[input]; });
  for (std::size_t at = 0; at < inputs; ++at)
    if (groups[order[at]] != at / group_inputs / grid.groups_per_scale)
      return stored.tensor.blame(
          fmt::format("it does not give each of the {} scales of a row its share of the inputs",
                      grid.scales.columns));
  order.resize(is_usual ? 0 : inputs);
  return order;
}

result<scale_grid> find_row_scales(tensor_finder& finder, const std::string& name,
                                   bool transposed) {
  return finder.find_scales(name, finder.quantisation().integer_blocks, {"F32", "F16", "BF16"},
                            transposed);
}

/// `zeros` may be empty.
result<matrix_source> assemble(tensor_finder& finder, std::size_t bits, code_reader codes,
                               scale_grid grid, code_reader zeros, const std::string& order_name) {
  TOWPATH_TRY(order, find_order(finder, order_name, grid));
  matrix_source matrix{finder.layout(),
                       {bits == 4 ? weight_format::q4 : weight_format::q8, grid.groups_per_scale,
                        grid.scales.float_format(), zeros != nullptr, !order.empty()}};
  matrix.order = order;
  matrix.read_rows = [codes = std::move(codes), grid = std::move(grid), zeros = std::move(zeros),
                      order = std::move(order)](const row_range& range, row_slab& slab) -> status {
    TOWPATH_CHECK(codes(range, slab.values));
    byte_buffer bytes(order.size());
    for (std::size_t first = 0; !order.empty() && first < slab.values.size();
         first += order.size()) {
      std::ranges::transform(order, bytes.begin(),
                             [row = &slab.values[first]](auto input) { return row[input]; });
      std::ranges::copy(bytes, &slab.values[first]);
    }
    if (zeros) {
      auto scales = range;
      scales.columns = divide_up(range.columns, grid.groups_per_scale * group_inputs);
      TOWPATH_CHECK(zeros(scales, bytes));
      slab.offsets.resize(bytes.size());
      std::ranges::transform(bytes, slab.offsets.begin(), std::to_integer<std::uint8_t>);
    }
    return grid.read(range, slab.scales);
  };
  return matrix;
}

/// GPTQ and AWQ keep their scales and zero points alike.
result<matrix_source> assemble_with_qzeros(tensor_finder& finder, std::size_t bits,
                                           code_reader codes, row_packing packing) {
  TOWPATH_TRY(grid, find_row_scales(finder, finder.beside("scales"), true));
  TOWPATH_TRY(zeros, finder.find(finder.beside("qzeros"),
                                 axes(grid.scales.columns,
                                      divide_up(finder.layout().stored_rows * bits, word_bits)),
                                 {"I32"}, true));
  return assemble(finder, bits, std::move(codes), std::move(grid),
                  packed_by_row(std::move(zeros), bits, packing), finder.beside("g_idx"));
}

} // namespace

result<matrix_source> find_compressed_integers(tensor_finder& finder, bool is_packed) {
  const auto& [name, rows, inputs] =
      std::tie(finder.layout().name, finder.layout().stored_rows, finder.layout().inputs);
  TOWPATH_TRY(bits,
              is_packed ? bits_of(finder, name + "_packed", 1, inputs) : result<std::size_t>{8});
  TOWPATH_TRY(values, is_packed
                          ? finder.find(name + "_packed",
                                        axes(rows, divide_up(inputs * bits, word_bits)), {"I32"})
                          : finder.find(name, axes(rows, inputs), {"I8"}));
  TOWPATH_TRY(grid, find_row_scales(finder, name + "_scale", false));
  code_reader zeros;
  if (const auto zeros_name = name + "_zero_point"; finder.tensors().contains(zeros_name)) {
    TOWPATH_TRY(stored,
                is_packed
                    ? finder.find(zeros_name,
                                  axes(divide_up(rows * bits, word_bits), grid.scales.columns),
                                  {"I32"})
                    : finder.find(zeros_name, axes(rows, grid.scales.columns), {"I8"}));
    zeros = is_packed ? packed_by_row(std::move(stored), bits, row_packing::plain)
                      : signed_bytes(std::move(stored));
  }
  return assemble(finder, bits,
                  is_packed ? packed_by_input(std::move(values), bits, inputs)
                            : signed_bytes(std::move(values)),
                  std::move(grid), std::move(zeros), name + "_g_idx");
}

result<matrix_source> find_gptq(tensor_finder& finder) {
  const auto& layout = finder.layout();
  const auto name = finder.beside("qweight");
  TOWPATH_TRY(bits, bits_of(finder, name, 0, layout.inputs));
  TOWPATH_TRY(
      words, finder.find(name, axes(divide_up(layout.inputs * bits, word_bits), layout.stored_rows),
                         {"I32"}, true));
  return assemble_with_qzeros(finder, bits, packed_by_input(std::move(words), bits, layout.inputs),
                              finder.quantisation().method == quantisation_method::gptq
                                  ? row_packing::gptq_v1
                                  : row_packing::plain);
}

result<matrix_source> find_awq(tensor_finder& finder) {
  const auto& layout = finder.layout();
  const auto name = finder.beside("qweight");
  TOWPATH_TRY(bits, bits_of(finder, name, 1, layout.stored_rows));
  TOWPATH_TRY(
      words, finder.find(name, axes(layout.inputs, divide_up(layout.stored_rows * bits, word_bits)),
                         {"I32"}, true));
  if (bits != 4)
    return words.tensor.blame("it has integers of 8 bits, and a host takes AWQ with 4");
  return assemble_with_qzeros(finder, bits, packed_by_row(std::move(words), bits, row_packing::awq),
                              row_packing::awq);
}

} // namespace towpath::detail::experts
