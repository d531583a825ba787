#include <towpath/transports/rdma/side_protocol.hpp>

#include <towpath/core/version.hpp>

namespace towpath::rdma {
namespace {

/// The fields of version 1, which later ones begin with.
template <class Visit, class Message>
void visit_first_version(Visit& visit, Message& message, std::uint32_t& bytes_key,
                         std::uint32_t& guards_key) {
  auto& exported = message.exported;
  visit(message.version, message.verb, message.failure.code, message.failure.message,
        message.from.frames, exported.shape, exported.bytes.address, exported.guards.address,
        bytes_key, guards_key);
}

template <class Visit, class Message>
void visit_additions(Visit& visit, Message& message) {
  visit(message.id, message.card, message.from.moves_number, message.from.moves_first_packet,
        message.from.needs_header, message.addresses, message.exported.bytes.keys,
        message.exported.guards.keys);
}

std::uint32_t first_key_of(const remote_place& place) {
  return place.keys.empty() ? 0 : static_cast<std::uint32_t>(place.keys[0]);
}

} // namespace

frame side_message::encode() const {
  wire_writer write;
  auto bytes_key = first_key_of(exported.bytes);
  auto guards_key = first_key_of(exported.guards);
  visit_first_version(write, *this, bytes_key, guards_key);
  if (version != first_version)
    visit_additions(write, *this);
  return {frame_kind::notice, newest, write.take()};
}

result<side_message> side_message::decode(const frame& content) {
  wire_reader read{content.payload};
  side_message message{.newest = content.call};
  std::uint32_t bytes_key = 0;
  std::uint32_t guards_key = 0;
  visit_first_version(read, message, bytes_key, guards_key);
  TOWPATH_CHECK(check_version("rdma", message.version, {first_version, newest_version}));
  message.exported.bytes.keys = {bytes_key};
  message.exported.guards.keys = {guards_key};
  if (message.version != first_version)
    visit_additions(read, message);
  if (!read.complete() || message.addresses.size() > max_cards ||
      (message.verb == side_verb::cards && message.addresses.empty()))
    return fail(errc::protocol, "the peer's RDMA endpoint is malformed");
  return message;
}

void write_keys(remote_tensor& into, const region& keys, std::uint32_t version, card_set in_use) {
  if (version != first_version) {
    wire_writer write;
    write(keys.remote_keys());
    into.key = write.take();
    return;
  }
  for (std::size_t card = 0; card < keys.registrations.size(); ++card)
    if (in_use[card] && keys.registrations[card])
      into.region = keys.registrations[card]->rkey;
}

result<remote_place> read_keys(const remote_tensor& from, std::uint32_t version) {
  remote_place place{from.address, {static_cast<std::uint32_t>(from.region)}};
  if (version == first_version)
    return place;
  wire_reader read{from.key};
  read(place.keys);
  if (!read.complete())
    return fail(errc::protocol, "the RDMA keys of the peer's tensor are malformed");
  return place;
}

} // namespace towpath::rdma
