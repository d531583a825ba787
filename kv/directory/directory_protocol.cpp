#include <towpath/kv/directory/directory_protocol.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/kv/limits.hpp>

namespace towpath::kv {
namespace {

template <class Visitor, class Message>
void visit_fields(Visitor& visit, Message& m) {
  visit(m.verb, m.number, m.view, m.purpose, m.request_id, m.tags, m.lost_tags, m.keys,
        m.sightings);
}

} // namespace

std::uint64_t tag_of(const block_key& key) {
  std::uint64_t tag = 0;
  std::memcpy(&tag, key.bytes.data(), sizeof tag);
  return tag;
}

byte_buffer encode(const directory_message& message) {
  wire_writer write;
  visit_fields(write, message);
  return write.take();
}

result<directory_message> decode_directory_message(std::span<const std::byte> bytes) {
  wire_reader read{bytes};
  directory_message message;
  visit_fields(read, message);
  if (!read.complete() || message.keys.size() > max_blocks_per_call)
    return fail(errc::protocol, "a directory message of {} bytes is malformed", bytes.size());
  return message;
}

} // namespace towpath::kv
