// GGML stores a row as blocks, each with the codes and the scales of some neighbouring inputs.

#include <towpath/experts/checkpoint/gguf_blocks.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/tensor_view.hpp>
#include <towpath/core/text.hpp>
#include <towpath/experts/checkpoint/stored_array.hpp>
#include <towpath/experts/weights/floats.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

using enum weight_format;

/// Where one block goes within a `row_slab`.
struct block_parts {
  std::byte* codes;
  std::byte* inner;
  float& scale;
  float& offset;
};

float half_at(const std::byte* from) {
  float value = 0;
  widen(from, dtype::f16, {&value, 1});
  return value;
}

/// The low nibbles of `count` bytes come first, and then their high ones.
void split_nibbles(const std::byte* __restrict from, std::size_t count, std::byte* __restrict to) {
  for (std::size_t at = 0; at < count; ++at) {
    to[at] = from[at] & std::byte{15};
    to[count + at] = from[at] >> 4U;
  }
}

/// Each of 32 bytes has `Bits` more bits for the same input of each of several groups.
template <std::size_t Bits>
void add_high_bits(const std::byte* __restrict from, std::byte* __restrict codes) {
  for (std::size_t group = 0; group < 8 / Bits; ++group)
    for (std::size_t at = 0; at < group_inputs; ++at)
      codes[group * group_inputs + at] |= (from[at] >> (group * Bits) & std::byte{(1U << Bits) - 1})
                                          << 4U;
}

void unpack_q8_0(const std::byte* block, const block_parts& to) {
  to.scale = half_at(block);
  std::transform(block + 2, block + 2 + group_inputs, to.codes,
                 [](std::byte code) { return code ^ std::byte{0x80}; });
}

void unpack_q4_0(const std::byte* block, const block_parts& to) {
  to.scale = half_at(block);
  split_nibbles(block + 2, 16, to.codes);
}

void unpack_mxfp4(const std::byte* block, const block_parts& to) {
  to.inner[0] = block[0];
  split_nibbles(block + 1, 16, to.codes);
}

/// Twelve bytes hold two factors of 6 bits for each of eight groups.
template <bool HasFifthBits>
void unpack_with_minima(const std::byte* block, const block_parts& to) {
  to.scale = half_at(block);
  to.offset = half_at(block + 2);
  const auto* factors = block + 4;
  for (std::size_t group = 0; group < 4; ++group)
    for (std::size_t kind = 0; kind < 2; ++kind) {
      const auto first = factors[4 * kind + group];
      to.inner[2 * group + kind] = first & std::byte{63};
      to.inner[2 * (group + 4) + kind] =
          first >> 6U << 4U | (factors[8 + group] >> (4 * kind) & std::byte{15});
    }
  for (std::size_t pair = 0; pair < 4; ++pair)
    split_nibbles(block + (HasFifthBits ? 48 : 16) + 32 * pair, 32, to.codes + 64 * pair);
  if constexpr (HasFifthBits)
    add_high_bits<1>(block + 16, to.codes);
}

void unpack_q6_k(const std::byte* block, const block_parts& to) {
  for (std::size_t half = 0; half < 2; ++half) {
    split_nibbles(block + 64 * half, 64, to.codes + 128 * half);
    add_high_bits<2>(block + 128 + 32 * half, to.codes + 128 * half);
  }
  std::transform(block + 192, block + 208, to.inner,
                 [](std::byte factor) { return factor ^ std::byte{0x80}; });
  to.scale = half_at(block + 208);
}

struct block_type {
  std::string_view name;
  weight_format format;
  std::size_t inputs;
  std::size_t bytes;
  /// Null for floats.
  void (*unpack)(const std::byte* block, const block_parts& to) = nullptr;
};

constexpr std::array<block_type, 9> block_types{
    {{"F32", f32, 1, 4},
     {"F16", f16, 1, 2},
     {"BF16", bf16, 1, 2},
     {"Q8_0", q8, 32, 34, unpack_q8_0},
     {"Q6_K", q6_k, 256, 210, unpack_q6_k},
     {"Q5_K", q5_k, 256, 176, unpack_with_minima<true>},
     {"Q4_K", q4_k, 256, 144, unpack_with_minima<false>},
     {"Q4_0", q4, 32, 18, unpack_q4_0},
     {"MXFP4", gguf_mxfp4, 32, 17, unpack_mxfp4}}};

result<const block_type*> check_tensor(const stored_tensor& tensor,
                                       const std::vector<std::int64_t>& shape,
                                       std::span<const block_type> types) {
  const auto type = std::ranges::find(types, tensor.type, &block_type::name);
  if (type == types.end()) {
    std::vector<std::string> names;
    for (const auto& each : types)
      names.emplace_back(each.name);
    return tensor.blame(
        fmt::format("it is {}, and a host takes only {}", tensor.type, join(names)));
  }
  if (tensor.shape != shape)
    return tensor.blame(fmt::format("its shape is {}, but the model's metadata needs {}",
                                    format_shape(tensor.shape), format_shape(shape)));
  if (shape.back() % type->inputs != 0)
    return tensor.blame(
        fmt::format("{} needs rows that are a multiple of {}", type->name, type->inputs));
  auto bytes = shape.back() / type->inputs * type->bytes;
  for (const auto size : std::span{shape}.first(shape.size() - 1))
    bytes *= size;
  if (bytes > tensor.bytes)
    return tensor.blame(fmt::format("the file is truncated: it has {} bytes, and needs {}",
                                    tensor.file->size, tensor.offset + bytes));
  return &*type;
}

void unpack_blocks(const block_type& type, const byte_buffer& blocks, row_slab& slab) {
  const auto count = blocks.size() / type.bytes;
  const auto inner_bytes = type.inputs / group_inputs * facts(type.format).inner_scales;
  slab.values.resize(count * type.inputs);
  slab.inner.resize(count * inner_bytes);
  slab.scales.resize(count);
  slab.offsets.resize(count);
  for (std::size_t at = 0; at < count; ++at)
    type.unpack(&blocks[at * type.bytes],
                {&slab.values[at * type.inputs], slab.inner.data() + at * inner_bytes,
                 slab.scales[at], slab.offsets[at]});
  if (type.format != q4_k && type.format != q5_k)
    slab.offsets.clear();
}

} // namespace

result<matrix_source> gguf_matrix(const matrix_layout& layout, std::size_t experts,
                                  const stored_tensor& values, const stored_tensor* bias) {
  TOWPATH_TRY(type,
              check_tensor(values, axes(experts, layout.stored_rows, layout.inputs), block_types));
  const stored_array rows{values, layout.stored_rows, layout.inputs / type->inputs, type->bytes};
  matrix_source matrix{layout,
                       {type->format, std::max<std::size_t>(type->inputs / group_inputs, 1), f16}};
  matrix.tensors = {values};
  matrix.read_rows = [rows, type = type](const row_range& range, row_slab& slab) -> status {
    if (type->unpack == nullptr)
      return rows.read(range, slab.values);
    byte_buffer blocks;
    TOWPATH_CHECK(rows.read(range, blocks));
    unpack_blocks(*type, blocks, slab);
    return {};
  };
  if (bias != nullptr) {
    TOWPATH_TRY(floats, check_tensor(*bias, axes(experts, layout.stored_rows),
                                     std::span{block_types}.first(3)));
    matrix.tensors.push_back(*bias);
    matrix.read_biases = bias_reader({*bias, layout.stored_rows, 1, floats->bytes});
  }
  return matrix;
}

} // namespace towpath::detail::experts
