#include <towpath/experts/protocol.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/version.hpp>
#include <towpath/experts/limits.hpp>
#include <towpath/experts/weights/floats.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

constexpr std::size_t max_message_bytes = 1024;

template <class Visitor, class Message>
void visit_fields(Visitor& visit, Message& m) {
  if constexpr (std::is_same_v<std::remove_const_t<Message>, catalogue>)
    visit(m.model.name, m.model.fingerprint, m.model.hidden, m.model.experts_per_layer,
          m.model.layers, m.numerics, m.experts, m.peers);
  else
    visit(m.type, m.layer, m.hidden, m.timeout_ms, m.weights, m.tokens, m.experts, m.request_id);
}

template <class Message>
byte_buffer write_message(const Message& message) {
  wire_writer write;
  write(protocol_version);
  visit_fields(write, message);
  return write.take();
}

error malformed(std::size_t bytes) {
  return fail(errc::protocol, "an expert frame of {} bytes is malformed", bytes);
}

byte_buffer reply_header(errc code, std::uint32_t backlog) {
  wire_writer write;
  write(protocol_version, code, backlog);
  return write.take();
}

} // namespace

byte_buffer encode(const catalogue& message) {
  return write_message(message);
}

byte_buffer encode(const forward_request& message, std::size_t x_bytes) {
  auto payload = write_message(message);
  payload.resize(payload.size() + x_bytes);
  return payload;
}

void seal_reply(byte_buffer& payload, std::uint32_t backlog) {
  std::ranges::copy(reply_header({}, backlog), payload.begin());
}

byte_buffer encode_refusal(const error& reason, std::uint32_t backlog) {
  auto payload = reply_header(reason.code, backlog);
  std::ranges::copy(std::as_bytes(std::span{reason.message}), std::back_inserter(payload));
  return payload;
}

result<catalogue> decode_catalogue(std::span<const std::byte> bytes) {
  wire_reader read{bytes};
  TOWPATH_CHECK(read_version("expert", read, protocol_version));
  catalogue message;
  visit_fields(read, message);
  const auto& model = message.model;
  const auto exists = [&model](const held_expert& each) {
    return each.id.index < model.experts_per_layer &&
           std::ranges::binary_search(model.layers, each.id.layer);
  };
  if (!read.complete() || model.hidden == 0 || model.hidden > max_width || model.layers.empty() ||
      model.experts_per_layer == 0 || model.layers.size() * model.experts_per_layer > max_experts ||
      std::ranges::adjacent_find(model.layers, std::greater_equal{}) != model.layers.end() ||
      !std::ranges::all_of(message.experts, exists))
    return malformed(bytes.size());
  return message;
}

result<forward_request> decode_request(std::span<const std::byte> bytes) {
  wire_reader read{bytes};
  TOWPATH_CHECK(read_version("expert", read, protocol_version));
  forward_request message;
  visit_fields(read, message);
  message.x = read.rest();
  const auto token_bytes = message.hidden * size_of(message.type);
  if (!read.ok() || !is_plain_float(message.type) || token_bytes == 0 ||
      message.x.size() % token_bytes != 0 || message.tokens.size() != message.experts.size())
    return malformed(bytes.size());
  const auto tokens = message.x.size() / token_bytes;
  if (tokens > message.tokens.size() ||
      std::ranges::any_of(message.tokens, [tokens](auto each) { return each >= tokens; }))
    return malformed(bytes.size());
  return message;
}

forward_reply decode_reply(std::span<const std::byte> bytes) {
  wire_reader read{bytes};
  const auto known = read_version("expert", read, protocol_version);
  errc code{};
  forward_reply reply;
  read(code, reply.backlog);
  const auto rest = read.rest();
  if (!known || !read.ok())
    return {0, known ? malformed(bytes.size()) : known.error()};
  if (code == errc{})
    reply.rows = rest;
  else
    reply.rows = error{code <= errc::internal ? code : errc::protocol,
                       printable({reinterpret_cast<const char*>(rest.data()),
                                  std::min(rest.size(), max_message_bytes)})};
  return reply;
}

} // namespace towpath::detail::experts
