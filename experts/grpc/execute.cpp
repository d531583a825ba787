#include <towpath/experts/grpc/execute.hpp>

#include <towpath/core/text.hpp>
#include <towpath/experts/grpc/protobuf.hpp>
#include <towpath/experts/limits.hpp>

#include <array>
#include <cstring>

namespace towpath::detail::experts::kit {
namespace {

// Field numbers: of the request, of the reply, and of the refusal in a reply.
constexpr protozero::pbf_tag_type instance_field = 1;
constexpr protozero::pbf_tag_type layer_field = 2;
constexpr protozero::pbf_tag_type tokens_field = 4;
constexpr protozero::pbf_tag_type hidden_field = 5;
constexpr protozero::pbf_tag_type top_k_field = 6;
constexpr protozero::pbf_tag_type type_field = 7;
constexpr protozero::pbf_tag_type input_field = 8;
constexpr protozero::pbf_tag_type experts_field = 9;
constexpr protozero::pbf_tag_type weights_field = 10;

constexpr protozero::pbf_tag_type sums_field = 1;
constexpr protozero::pbf_tag_type refusal_field = 2;

constexpr protozero::pbf_tag_type code_field = 1;
constexpr protozero::pbf_tag_type retryable_field = 2;
constexpr protozero::pbf_tag_type missing_field = 5;
constexpr protozero::pbf_tag_type reason_field = 6;

/// In the order of their numbers, which start at 1.
constexpr std::array types{dtype::f16, dtype::bf16, dtype::f32};

/// In the order of their numbers. A router waits only for a worker that is `overloaded`.
constexpr std::array<std::pair<errc, std::string_view>, 7> refusals{
    {{errc::io, "it refused the call"},
     {errc::overloaded, "it is busy"},
     {errc::io, "it is draining"},
     {errc::io, "it wants a newer topology"},
     {errc::not_found, "an expert is not ready"},
     {errc::invalid_argument, "it finds the request invalid"},
     {errc::not_implemented, "it does not support the request"}}};
constexpr std::uint32_t not_ready_code = 4;

constexpr std::size_t max_reason_bytes = 1024;

/// The fields of a message that repeats none. The last of each counts, and unknown ones are
/// skipped, as protobuf asks.
struct flat_message {
  static constexpr std::size_t fields = weights_field + 1;

  static result<flat_message> read(std::string_view message) {
    flat_message found;
    TOWPATH_CHECK(read_fields(message, [&found](protozero::pbf_reader& field) {
      const auto tag = field.tag();
      if (tag < fields && field.wire_type() == protozero::pbf_wire_type::varint)
        found.numbers[tag] = field.get_uint32();
      else if (tag < fields && field.wire_type() == delimited)
        found.bytes[tag] = read_bytes(field);
      else
        field.skip();
      return status{};
    }));
    return found;
  }

  std::array<std::uint32_t, fields> numbers{};
  std::array<std::string_view, fields> bytes{};
};

status check_matrix(std::string_view name, std::string_view values, std::uint64_t rows,
                    std::uint64_t columns, std::size_t value_bytes) {
  if (values.size() % value_bytes != 0 || values.size() / value_bytes != rows * columns)
    return fail(errc::protocol, "{} has {} bytes, which do not fit [{}, {}] values of {} bytes",
                name, values.size(), rows, columns, value_bytes);
  return {};
}

error decode_refusal(std::string_view message) {
  const auto found = flat_message::read(message);
  if (!found)
    return found.error();
  const auto code = found->numbers[code_field];
  const auto& [kind, words] = refusals[code < refusals.size() ? code : 0];
  const auto reason = printable(found->bytes[reason_field].substr(0, max_reason_bytes));
  return fail(kind, "{}{}{}", words, reason.empty() ? "" : ": ", reason);
}

template <class Value>
void add_values(protozero::pbf_writer& fields, protozero::pbf_tag_type field,
                const std::vector<Value>& values) {
  fields.add_bytes(field, reinterpret_cast<const char*>(values.data()),
                   values.size() * sizeof(Value));
}

} // namespace

result<request> decode_execute_request(std::string_view message) {
  TOWPATH_TRY(found, flat_message::read(message));
  const auto tokens = found.numbers[tokens_field];
  const auto hidden = found.numbers[hidden_field];
  const auto top_k = found.numbers[top_k_field];
  const auto type_number = found.numbers[type_field];
  if (type_number == 0 || type_number > types.size())
    return fail(errc::protocol, "dtype is {}, and must be 1 (FP16), 2 (BF16) or 3 (FP32)",
                type_number);
  if (top_k == 0 || top_k > max_top_k)
    return fail(errc::protocol, "top_k is {}, and must be from 1 to {}", top_k, max_top_k);
  const auto type = types[type_number - 1];
  const auto x = found.bytes[input_field];
  const auto ids = found.bytes[experts_field];
  const auto weights = found.bytes[weights_field];
  TOWPATH_CHECK(check_matrix("hidden_states", x, tokens, hidden, size_of(type)));
  TOWPATH_CHECK(check_matrix("expert_ids", ids, tokens, top_k, sizeof(std::int32_t)));
  TOWPATH_CHECK(check_matrix("routing_weights", weights, tokens, top_k, sizeof(float)));
  request wanted{.layer = found.numbers[layer_field],
                 .top_k = top_k,
                 .x = {type, {tokens, hidden}, std::as_bytes(std::span{x})},
                 .weights = std::as_bytes(std::span{weights})};
  wanted.experts.reserve(ids.size() / sizeof(std::int32_t));
  for (std::size_t at = 0; at < ids.size(); at += sizeof(std::int32_t)) {
    std::int32_t id = 0;
    std::memcpy(&id, &ids[at], sizeof id);
    if (id < no_expert)
      return fail(errc::protocol, "token {} has the expert id {}, and the least is -1",
                  wanted.experts.size() / top_k, id);
    wanted.experts.push_back(id == no_expert ? skipped : static_cast<std::uint32_t>(id));
  }
  return wanted;
}

result<std::span<const std::byte>> decode_execute_reply(std::string_view message) {
  result<std::span<const std::byte>> outcome =
      fail(errc::protocol, "its reply has neither a result nor an error");
  TOWPATH_CHECK(read_fields(message, [&outcome](protozero::pbf_reader& field) {
    if (field.tag() == sums_field && field.wire_type() == delimited) {
      const auto sums = read_bytes(field);
      outcome = std::as_bytes(std::span{sums});
    } else if (field.tag() == refusal_field && field.wire_type() == delimited) {
      outcome = decode_refusal(read_bytes(field));
    } else {
      field.skip();
    }
    return status{};
  }));
  return outcome;
}

std::string encode_execute_request(const execute_settings& worker, std::uint32_t layer,
                                   std::span<const std::uint32_t> experts, dtype type,
                                   std::size_t hidden) {
  std::vector<std::uint32_t> ids(experts.size() * worker.top_k, skipped);
  std::vector<float> weights(ids.size());
  for (std::size_t token = 0; token < experts.size(); ++token) {
    ids[token * worker.top_k] = experts[token];
    weights[token * worker.top_k] = 1;
  }
  std::string message;
  protozero::pbf_writer fields{message};
  fields.add_uint64(instance_field, worker.instance);
  fields.add_uint32(layer_field, layer);
  fields.add_uint64(tokens_field, experts.size());
  fields.add_uint64(hidden_field, hidden);
  fields.add_uint32(top_k_field, worker.top_k);
  fields.add_int64(type_field, std::ranges::find(types, type) - types.begin() + 1);
  add_values(fields, experts_field, ids);
  add_values(fields, weights_field, weights);
  const auto bytes = experts.size() * hidden * size_of(type);
  start_bytes(message, input_field, bytes);
  message.resize(message.size() + bytes);
  return message;
}

std::string encode_execute_reply(std::size_t bytes) {
  std::string message;
  start_bytes(message, sums_field, bytes);
  message.resize(message.size() + bytes);
  return message;
}

std::string encode_not_ready(std::span<const std::uint32_t> experts, const std::string& reason) {
  std::string refusal;
  protozero::pbf_writer fields{refusal};
  fields.add_uint32(code_field, not_ready_code);
  fields.add_bool(retryable_field, true);
  fields.add_packed_uint32(missing_field, experts.begin(), experts.end());
  fields.add_string(reason_field, reason);
  std::string message;
  protozero::pbf_writer{message}.add_message(refusal_field, refusal);
  return message;
}

} // namespace towpath::detail::experts::kit
