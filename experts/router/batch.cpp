#include <towpath/experts/router/batch.hpp>

#include <towpath/core/copy/overlap.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/experts/host/engine.hpp>
#include <towpath/experts/limits.hpp>
#include <towpath/experts/weights/floats.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

std::byte* address_of(const tensor_view& matrix, std::size_t row, std::size_t column) {
  const auto element = static_cast<std::int64_t>(row) * matrix.strides[0] +
                       static_cast<std::int64_t>(column) * matrix.strides[1];
  return static_cast<std::byte*>(matrix.data) +
         element * static_cast<std::int64_t>(size_of(matrix.type));
}

template <class T>
T read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

/// `Value` is a float, or the bits of a bfloat16.
template <class Value>
void add_weighted(const std::byte* row, float weight, std::span<float> sum) {
  for (std::size_t at = 0; at < sum.size(); ++at) {
    const auto value = read<Value>(row + at * sizeof(Value));
    if constexpr (std::is_same_v<Value, float>)
      sum[at] += weight * value;
    else
      sum[at] += weight * from_bf16(value);
  }
}

status check_matrix(std::string_view name, const tensor_view& tensor, std::string_view axes,
                    bool right_type, std::string_view types) {
  if (const auto valid = name == "out" ? tensor.validate_writable() : tensor.validate(); !valid)
    return about(name, valid.error());
  if (tensor.shape.size() != 2 || !right_type)
    return fail(errc::invalid_argument, "{} is {} {}, and must be {} {}", name,
                to_string(tensor.type), format_shape(tensor.shape), types, axes);
  return {};
}

} // namespace

status token_batch::validate_tensors(const model_identity& model) const {
  constexpr auto floats = "float32, float16 or bfloat16";
  const bool integers = expert_ids.type >= dtype::i8 && expert_ids.type <= dtype::u64;
  TOWPATH_CHECK(check_matrix("x", x, "[tokens, hidden]", is_plain_float(x.type), floats));
  TOWPATH_CHECK(check_matrix("out", out, "[tokens, hidden]", is_plain_float(out.type), floats));
  TOWPATH_CHECK(check_matrix("expert_ids", expert_ids, "[tokens, top_k]", integers, "integers"));
  TOWPATH_CHECK(check_matrix("weights", weights, "[tokens, top_k]",
                             is_plain_float(weights.type) || weights.type == dtype::f64, "floats"));
  if (x.shape[1] != model.hidden)
    return fail(errc::invalid_argument, "x has the hidden size {}, but the model's is {}",
                x.shape[1], model.hidden);
  if (out.shape != x.shape || weights.shape != expert_ids.shape || weights.shape[0] != x.shape[0])
    return fail(errc::invalid_argument,
                "the shapes do not agree: x {}, out {}, expert_ids {}, weights {}",
                format_shape(x.shape), format_shape(out.shape), format_shape(expert_ids.shape),
                format_shape(weights.shape));
  // A token's row of `out` is written once its row of `x` is no longer needed.
  if ((!is_same_view(out, x) && overlap(out, x)) || overlap(out, expert_ids) ||
      overlap(out, weights))
    return fail(errc::invalid_argument,
                "out overlaps an input; it must be x itself, or have memory of its own");
  if (x.bytes() > max_batch_bytes || top_k() > max_top_k)
    return fail(errc::invalid_argument,
                "the batch has {} and a top_k of {}; the limits are {} and {}",
                format_size(x.bytes()), top_k(), format_size(max_batch_bytes), max_top_k);
  if (!std::ranges::binary_search(model.layers, layer))
    return fail(errc::invalid_argument,
                "layer {} has no experts; the model's are in layers {} to {}", layer,
                model.layers.front(), model.layers.back());
  return {};
}

status token_batch::validate(const model_identity& model) const {
  TOWPATH_CHECK(validate_tensors(model));
  for (std::size_t token = 0; token < tokens(); ++token)
    for (std::size_t choice = 0; choice < top_k(); ++choice)
      if (const auto index = expert_at(token, choice);
          index < no_expert || index >= model.experts_per_layer)
        return fail(errc::invalid_argument,
                    "token {} has the expert id {}, but the ids are from 0 to {}, or -1 for none",
                    token, index, model.experts_per_layer - 1);
  return {};
}

std::int64_t token_batch::expert_at(std::size_t token, std::size_t choice) const {
  const auto size = size_of(expert_ids.type);
  std::uint64_t bits = 0;
  std::memcpy(&bits, address_of(expert_ids, token, choice), size);
  const auto unused = expert_ids.type <= dtype::i64 ? 64 - 8 * size : 0;
  return static_cast<std::int64_t>(bits << unused) >> unused;
}

float token_batch::weight_at(std::size_t token, std::size_t choice) const {
  const auto* from = address_of(weights, token, choice);
  if (weights.type == dtype::f64)
    return static_cast<float>(read<double>(from));
  float weight = 0;
  widen(from, weights.type, {&weight, 1});
  return weight;
}

void token_batch::copy_token(std::size_t token, std::byte* into) const {
  const std::size_t hidden = x.shape[1];
  const auto run = x.strides[1] == 1 ? hidden : 1;
  for (std::size_t at = 0; at < hidden; at += run)
    std::memcpy(into + at * size_of(x.type), address_of(x, token, at), run * size_of(x.type));
}

void token_batch::combine(std::size_t first_token, std::size_t count,
                          std::span<const std::byte* const> rows) const {
  const std::size_t hidden = x.shape[1];
  const auto run = out.strides[1] == 1 ? hidden : 1;
  std::vector<float> sum(hidden);
  for (std::size_t token = 0; token < count; ++token) {
    std::ranges::fill(sum, 0.0F);
    for (std::size_t choice = 0; choice < top_k(); ++choice) {
      if (rows[token * top_k() + choice] == nullptr)
        continue;
      const auto add =
          row_type(x.type) == dtype::bf16 ? add_weighted<std::uint16_t> : add_weighted<float>;
      add(rows[token * top_k() + choice], weight_at(first_token + token, choice), sum);
    }
    for (std::size_t at = 0; at < hidden; at += run)
      narrow(std::span{sum}.subspan(at, run), out.type, address_of(out, first_token + token, at));
  }
}

} // namespace towpath::detail::experts
