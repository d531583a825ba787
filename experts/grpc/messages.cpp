#include <towpath/experts/grpc/messages.hpp>

#include <towpath/experts/checkpoint/json.hpp>
#include <towpath/experts/grpc/protobuf.hpp>
#include <towpath/experts/limits.hpp>
#include <towpath/experts/weights/floats.hpp>

#include <algorithm>
#include <charconv>

namespace towpath::detail::experts::kit {
namespace {

// Field numbers: of the request, of each of its sequences, and of the reply.
constexpr protozero::pbf_tag_type instance_field = 1;
constexpr protozero::pbf_tag_type sequence_field = 2;
constexpr protozero::pbf_tag_type input_field = 3;
constexpr protozero::pbf_tag_type expert_field = 2;
constexpr protozero::pbf_tag_type output_field = 1;

constexpr std::size_t max_header_bytes = 4096;
constexpr std::size_t max_axes = 3;

constexpr std::array<std::pair<dtype, std::string_view>, 3> type_names{
    {{dtype::f32, "F32"}, {dtype::f16, "F16"}, {dtype::bf16, "BF16"}}};

/// Skips other fields, as protobuf asks.
template <class Visit>
status for_each_field(std::string_view message, protozero::pbf_tag_type wanted, Visit visit) {
  return read_fields(message, [&](protozero::pbf_reader& field) -> status {
    if (field.tag() == wanted && field.wire_type() == delimited)
      return visit(read_bytes(field));
    field.skip();
    return {};
  });
}

result<tensor> decode_safetensors(std::string_view blob) {
  std::uint64_t length = 0;
  if (blob.size() >= sizeof length)
    std::memcpy(&length, blob.data(), sizeof length);
  if (length == 0 || length > std::min(max_header_bytes, blob.size() - sizeof length))
    return fail(errc::protocol, "the tensor is not safetensors with a header of up to {} bytes",
                max_header_bytes);
  TOWPATH_TRY(header, parse_object(blob.substr(sizeof length, length), "the tensor's header"));
  header.erase("__metadata__");
  if (header.size() != 1 || !header["data"].is_object())
    return fail(errc::protocol, "the tensor must have one entry, named \"data\"");
  auto& entry = header["data"];
  const auto* name = entry["dtype"].get_ptr<const std::string*>();
  const auto* type = std::ranges::find_if(
      type_names, [name](const auto& each) { return name != nullptr && *name == each.second; });
  if (type == type_names.end())
    return fail(errc::protocol, "the tensor's dtype is {}, and must be F32, F16 or BF16",
                quote(name != nullptr ? *name : ""));
  tensor found{type->first, {}, std::as_bytes(std::span{blob.substr(sizeof length + length)})};
  const auto& shape = entry["shape"];
  bool fits = shape.is_array() && shape.size() <= max_axes;
  std::uint64_t bytes = size_of(found.type);
  for (std::size_t axis = 0; fits && axis < shape.size(); ++axis)
    fits = shape[axis].is_number_unsigned() &&
           !__builtin_mul_overflow(
               bytes, found.shape.emplace_back(shape[axis].get<std::uint64_t>()), &bytes);
  if (!fits || bytes != found.values.size() || entry["data_offsets"] != json::array({0, bytes}))
    return fail(errc::protocol, "the tensor's shape and offsets do not fit its {} bytes",
                found.values.size());
  return found;
}

/// The last of a repeated field counts, as protobuf asks.
result<tensor> decode_tensor(std::string_view message, protozero::pbf_tag_type field) {
  std::string_view blob;
  TOWPATH_CHECK(for_each_field(message, field, [&blob](std::string_view value) {
    blob = value;
    return status{};
  }));
  return decode_safetensors(blob);
}

void append_tensor(std::string& message, protozero::pbf_tag_type field, dtype type,
                   std::initializer_list<std::size_t> shape) {
  std::size_t bytes = size_of(type);
  std::string axes;
  for (const auto extent : shape) {
    bytes *= extent;
    axes += (axes.empty() ? "" : ",") + std::to_string(extent);
  }
  const auto* name =
      std::ranges::find_if(type_names, [type](const auto& each) { return each.first == type; });
  auto header = fmt::format(R"({{"data":{{"dtype":"{}","shape":[{}],"data_offsets":[0,{}]}}}})",
                            name->second, axes, bytes);
  const std::uint64_t length = round_up(header.size(), sizeof length);
  header.resize(length, ' ');
  start_bytes(message, field, sizeof length + length + bytes);
  message.append(reinterpret_cast<const char*>(&length), sizeof length).append(header);
  message.resize(message.size() + bytes);
}

/// Takes `mark` and a number off the end of `text`.
bool take_number(std::string_view& text, std::string_view mark, std::uint32_t& number) {
  const auto at = text.rfind(mark);
  if (at == std::string_view::npos)
    return false;
  const auto [end, failure] = std::from_chars(text.begin() + at + mark.size(), text.end(), number);
  const bool whole = failure == std::errc{} && end == text.end();
  text = text.substr(0, at);
  return whole;
}

status add_expert(request& into, std::string_view id) {
  auto model = id;
  expert_id expert;
  constexpr std::string_view padding = "-e-1";
  const bool is_padding = model.ends_with(padding);
  if (is_padding) {
    model.remove_suffix(padding.size());
    expert.index = skipped;
  }
  if (!(is_padding || (take_number(model, "-e", expert.index) && expert.index != skipped)) ||
      !take_number(model, "/l", expert.layer))
    return fail(errc::protocol, "the expert id {} is not like MODEL/l0-e12", quote(id));
  if (into.experts.empty()) {
    into.model = model;
    into.layer = expert.layer;
  }
  if (model != into.model || expert.layer != into.layer)
    return fail(errc::protocol, "{} is of another model or layer than the call's first expert",
                quote(id));
  into.experts.push_back(expert.index);
  return {};
}

} // namespace

result<request> decode_request(std::string_view message) {
  TOWPATH_TRY(x, decode_tensor(message, input_field));
  if (x.shape.size() != 2)
    return fail(errc::protocol, "the tensor has {} axes, and must be [sequences, hidden]",
                x.shape.size());
  request found{.x = std::move(x)};
  std::size_t sequences = 0;
  TOWPATH_CHECK(for_each_field(message, sequence_field, [&](std::string_view sequence) -> status {
    const auto before = found.experts.size();
    TOWPATH_CHECK(for_each_field(sequence, expert_field,
                                 [&found](std::string_view id) { return add_expert(found, id); }));
    const auto count = found.experts.size() - before;
    found.top_k = sequences == 0 ? count : found.top_k;
    if (count != found.top_k || count == 0 || count > max_top_k)
      return fail(errc::protocol,
                  "sequence {} has {} experts; all must have the same number, from 1 to {}",
                  sequences, count, max_top_k);
    ++sequences;
    return {};
  }));
  if (sequences != found.x.shape[0])
    return fail(errc::protocol, "there are {} sequences, but the tensor has {} rows", sequences,
                found.x.shape[0]);
  return found;
}

result<tensor> decode_reply(std::string_view message) {
  return decode_tensor(message, output_field);
}

std::string encode_request(const std::string& model, expert_id expert, dtype type,
                           std::size_t tokens, std::size_t hidden) {
  std::string sequence;
  protozero::pbf_writer{sequence}.add_string(
      expert_field, fmt::format("{}/l{}-e{}", model, expert.layer, expert.index));
  std::string message;
  protozero::pbf_writer fields{message};
  fields.add_string(instance_field, "towpath");
  for (std::size_t token = 0; token < tokens; ++token)
    fields.add_message(sequence_field, sequence);
  append_tensor(message, input_field, type, {tokens, hidden});
  return message;
}

std::string encode_reply(dtype type, std::size_t tokens, std::size_t top_k, std::size_t hidden) {
  std::string message;
  append_tensor(message, output_field, type, {tokens, top_k, hidden});
  return message;
}

void convert(const std::byte* from, dtype from_type, std::byte* to, dtype to_type,
             std::size_t count) {
  if (from_type == to_type) {
    std::copy_n(from, count * size_of(to_type), to);
    return;
  }
  std::array<float, 1024> buffer;
  for (std::size_t at = 0; at < count; at += buffer.size()) {
    const auto values = std::span{buffer}.first(std::min(buffer.size(), count - at));
    widen(from + at * size_of(from_type), from_type, values);
    narrow(values, to_type, to + at * size_of(to_type));
  }
}

} // namespace towpath::detail::experts::kit
