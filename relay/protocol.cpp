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

template <class Visitor, class Reply, class Count>
void visit_reply(Visitor& visit, Reply& m, Count& count) {
  visit(m.failure.code, m.failure.message, m.ready, m.has_bytes, m.bytes, count);
  if constexpr (!std::is_const_v<Reply>)
    m.tensors.resize(std::min<std::size_t>(count, max_tensors));
  for (auto& each : m.tensors)
    visit(each.region, each.address, each.type, each.shape, each.strides, each.key);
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

result<request> decode_request(std::span<const std::byte> bytes) {
  wire_reader read{bytes};
  TOWPATH_CHECK(read_version("relay", read, protocol_version));
  request message;
  visit_request(read, message);
  if (!read.complete() || message.wanted < verb::open || message.wanted > verb::join ||
      message.mode > read_mode::faster_copy)
    return malformed();
  return message;
}

result<reply> decode_reply(std::span<const std::byte> bytes) {
  wire_reader read{bytes};
  TOWPATH_CHECK(read_version("relay", read, protocol_version));
  reply message;
  std::uint32_t count = 0;
  visit_reply(read, message, count);
  const auto sound = [&count](const remote_tensor& each) {
    return bool{each.view_at(&count).validate()};
  };
  if (!read.complete() || count != message.tensors.size() ||
      !std::ranges::all_of(message.tensors, sound))
    return malformed();
  return message;
}

} // namespace towpath::detail::relay
