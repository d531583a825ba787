#include <towpath/relay/protocol.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/version.hpp>

#include <algorithm>

namespace towpath::detail::relay {
namespace {

template <class Visitor, class Request>
void visit_request(Visitor& visit, Request& m) {
  visit(m.wanted, m.mode, m.rank, m.put, m.secret, m.receiver, m.get, m.have, m.takes_bytes);
}

template <class Visitor, class Tensor>
void visit_tensor(Visitor& visit, Tensor& m) {
  visit(m.region, m.address, m.type, m.shape, m.strides, m.key);
}

template <class Visitor, class Reply, class Count>
void visit_reply(Visitor& visit, Reply& m, Count& count) {
  visit(m.failure.code, m.failure.message, m.ready, m.has_bytes, m.bytes, count);
  if constexpr (!std::is_const_v<Reply>)
    m.tensors.resize(std::min<std::size_t>(count, max_tensors));
  for (auto& each : m.tensors)
    visit_tensor(visit, each);
}

bool is_sound(const remote_tensor& tensor) {
  std::byte anywhere{};
  return bool{tensor.view_at(&anywhere).validate()};
}

error malformed() {
  return fail(errc::protocol, "a relay frame is malformed");
}

} // namespace

byte_buffer encode(const request& message) {
  wire_writer write;
  write(protocol_version);
  visit_request(write, message);
  return write.take();
}

byte_buffer encode(const reply& message) {
  wire_writer write;
  write(protocol_version);
  const auto count = static_cast<std::uint32_t>(message.tensors.size());
  visit_reply(write, message, count);
  return write.take();
}

byte_buffer encode(const offer& content) {
  wire_writer write;
  write(static_cast<std::uint32_t>(content.tensors.size()));
  for (const auto& each : content.tensors)
    visit_tensor(write, each);
  if (content.witness)
    visit_tensor(write, *content.witness);
  return write.take();
}

result<offer> decode_offer(std::span<const std::byte> bytes) {
  wire_reader read{bytes};
  std::uint32_t count = 0;
  read(count);
  offer content;
  content.tensors.resize(std::min<std::size_t>(count, bytes.size()));
  for (auto& each : content.tensors)
    visit_tensor(read, each);
  if (!read.rest().empty())
    visit_tensor(read, content.witness.emplace());
  const auto& witness = content.witness;
  if (!read.complete() || !std::ranges::all_of(content.tensors, is_sound) ||
      (witness && (witness->type != dtype::u64 || !witness->shape.empty() || !is_sound(*witness))))
    return malformed();
  return content;
}

result<request> decode_request(std::span<const std::byte> bytes) {
  wire_reader read{bytes};
  TOWPATH_CHECK(read_version("relay", read, protocol_version));
  request message;
  visit_request(read, message);
  if (!read.complete() || message.wanted < verb::open || message.wanted > verb::join ||
      message.mode > read_mode::borrow)
    return malformed();
  return message;
}

result<reply> decode_reply(std::span<const std::byte> bytes) {
  wire_reader read{bytes};
  TOWPATH_CHECK(read_version("relay", read, protocol_version));
  reply message;
  std::uint32_t count = 0;
  visit_reply(read, message, count);
  if (!read.complete() || count != message.tensors.size() ||
      !std::ranges::all_of(message.tensors, is_sound))
    return malformed();
  return message;
}

} // namespace towpath::detail::relay
