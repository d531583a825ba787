// Version 1 of the protocol has one layout for all requests and one for all replies. A message
// fills the slots that are named like its fields. The other slots are sent blank, and are ignored
// when they arrive.

#include <towpath/core/fail.hpp>
#include <towpath/core/version.hpp>
#include <towpath/kv/limits.hpp>
#include <towpath/kv/protocol.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

template <class Slot, class Visitor, class Field>
void visit_slot(Visitor& visit, Field& field) {
  static_assert(std::is_same_v<Slot, std::remove_const_t<Field>>, "a field has its slot's type");
  if constexpr (std::is_same_v<Slot, block_space>)
    visit(field.model, field.revision, field.tenant, field.block_bytes, field.cells);
  else if constexpr (std::is_same_v<Slot, location_list>)
    visit(field.owner, field.locations, field.extents);
  else if constexpr (std::is_same_v<Slot, file_locations>)
    visit(field.paths, field.blocks, field.runs, field.threads);
  else
    visit(field);
}

template <class Slot, class Visitor>
void visit_blank(Visitor& visit) {
  Slot blank{};
  visit_slot<Slot>(visit, blank);
}

#define TOWPATH_SLOT(type, name)                                                                   \
  if constexpr (requires { message.name; })                                                        \
    visit_slot<type>(visit, message.name);                                                         \
  else                                                                                             \
    visit_blank<type>(visit)

/// A slot that the verbs of later releases use for a field of another name.
#define TOWPATH_SHARED_SLOT(type, name, other)                                                     \
  if constexpr (requires { message.other; })                                                       \
    visit_slot<type>(visit, message.other);                                                        \
  else                                                                                             \
    TOWPATH_SLOT(type, name)

/// What follows the version and the verb.
template <class Visitor, class Request>
void visit_request(Visitor& visit, Request& message) {
  TOWPATH_SLOT(std::uint8_t, chained);
  TOWPATH_SLOT(std::uint32_t, timeout_ms);
  TOWPATH_SLOT(lease_id, lease);
  TOWPATH_SLOT(block_space, space);
  TOWPATH_SLOT(std::vector<std::uint32_t>, part);
  TOWPATH_SLOT(std::vector<block_key>, keys);
  TOWPATH_SLOT(std::vector<block_key>, parent);
  TOWPATH_SLOT(std::vector<std::uint64_t>, checksums);
  TOWPATH_SHARED_SLOT(std::uint32_t, damaged, reason);
  TOWPATH_SLOT(call_round, round);
  TOWPATH_SHARED_SLOT(std::uint64_t, purges, cursor);
  TOWPATH_SLOT(std::uint8_t, streaming);
  TOWPATH_SLOT(std::string, from_tier);
  TOWPATH_SLOT(std::string, to_tier);
  TOWPATH_SLOT(std::string, group);
  TOWPATH_SLOT(kv_rank, rank);
  TOWPATH_SLOT(locate_purpose, purpose);
  TOWPATH_SHARED_SLOT(std::uint32_t, cached, missed);
  TOWPATH_SLOT(std::string, request_id);
  TOWPATH_SLOT(std::uint8_t, reads_files);
}

/// What follows the version and the error, whose code is zero after a success.
template <class Visitor, class Reply>
void visit_reply(Visitor& visit, Reply& message) {
  TOWPATH_SLOT(std::uint32_t, blocks);
  TOWPATH_SHARED_SLOT(std::uint32_t, refused, promised);
  TOWPATH_SHARED_SLOT(std::uint8_t, limited, has_gap);
  TOWPATH_SLOT(std::uint32_t, onward);
  TOWPATH_SHARED_SLOT(std::uint64_t, purges, cursor);
  TOWPATH_SLOT(std::uint32_t, heartbeat_ms);
  TOWPATH_SLOT(std::vector<block_state>, states);
  TOWPATH_SLOT(std::vector<std::uint32_t>, leased);
  TOWPATH_SHARED_SLOT(std::vector<std::uint64_t>, checksums, tags);
  TOWPATH_SLOT(location_list, locations);
  TOWPATH_SLOT(std::vector<incarnation>, holders);
  TOWPATH_SLOT(std::vector<std::string>, addresses);
  TOWPATH_SLOT(std::vector<holder_run>, runs);
  TOWPATH_SLOT(file_locations, files);
}

#undef TOWPATH_SHARED_SLOT
#undef TOWPATH_SLOT

/// A `members_notice` travels in these three slots of a reply.
struct members_slots {
  location_list locations;
  std::vector<incarnation> holders;
  std::uint8_t limited = 0;
};

/// Calls `use` with the type of the request that has `verb`, if there is one.
template <class Use, class... Requests>
void with_type_of(wire_verb verb, std::type_identity<std::variant<Requests...>>, Use use) {
  ((Requests::verb == verb ? use(std::type_identity<Requests>{}) : void()), ...);
}

error malformed(std::span<const std::byte> bytes) {
  return fail(errc::protocol, "a KV frame of {} bytes is malformed", bytes.size());
}

error out_of_range() {
  return fail(errc::protocol, "a KV request has a field out of range");
}

template <class Request>
status check_fields(const Request& message) {
  bool valid = true;
  std::size_t cells = 0;
  if constexpr (std::is_base_of_v<block_request, Request>) {
    const auto& part = message.part;
    cells = part.size();
    valid = message.parent.size() <= 1 && is_valid(message.space) && !part.empty() &&
            part.back() < message.space.cells &&
            std::ranges::adjacent_find(part, std::greater_equal{}) == part.end();
  } else if constexpr (requires { message.space; }) {
    valid = has_valid_names(message.space);
  }
  if constexpr (requires { message.round; })
    valid = valid && message.round <= call_round::onward;
  if constexpr (requires { message.group; })
    valid = valid && message.group.size() <= max_name_bytes &&
            message.rank.rank < message.rank.world_size;
  if constexpr (requires { message.request_id; })
    valid = valid && message.request_id.size() <= max_name_bytes;
  if (!valid)
    return out_of_range();
  if constexpr (requires { message.keys; })
    return check_call_size(message.keys.size(), cells);
  return {};
}

template <class Reply>
byte_buffer write_reply(const error& failure, const Reply& message) {
  wire_writer write;
  write(protocol_version, failure.code, failure.message);
  visit_reply(write, message);
  return write.take();
}

template <class Reply>
status read_reply(std::span<const std::byte> bytes, Reply& message) {
  wire_reader read{bytes};
  TOWPATH_CHECK(read_version("KV", read, protocol_version));
  error failure{errc{}};
  read(failure.code, failure.message);
  visit_reply(read, message);
  if (!read.complete())
    return malformed(bytes);
  return failure.code == errc{} ? status{} : status{std::move(failure)};
}

} // namespace

byte_buffer encode(const request& message) {
  wire_writer write;
  write(protocol_version, verb_of(message));
  std::visit([&write](const auto& typed) { visit_request(write, typed); }, message);
  return write.take();
}

byte_buffer encode_reply(const result<reply>& message) {
  if (!message)
    return write_reply(message.error(), std::monostate{});
  return std::visit([](const auto& typed) { return write_reply({errc{}}, typed); }, *message);
}

byte_buffer encode(const members_notice& message) {
  return write_reply({errc{}},
                     members_slots{{.owner = message.node}, message.others, message.takes_reports});
}

result<request> decode_request(std::span<const std::byte> bytes) {
  wire_reader read{bytes};
  TOWPATH_CHECK(read_version("KV", read, protocol_version));
  wire_verb verb{};
  read(verb);
  request message;
  std::optional<status> checked;
  with_type_of(verb, std::type_identity<request>{},
               [&]<class Request>(std::type_identity<Request>) {
                 auto& typed = message.emplace<Request>();
                 visit_request(read, typed);
                 checked = read.complete() ? check_fields(typed) : status{malformed(bytes)};
               });
  if (!checked)
    return read.ok() ? out_of_range() : malformed(bytes);
  TOWPATH_CHECK(*checked);
  return {std::move(message)};
}

result<reply> decode_reply(wire_verb asked, std::span<const std::byte> bytes) {
  reply message;
  std::optional<status> outcome;
  with_type_of(asked, std::type_identity<request>{},
               [&]<class Request>(std::type_identity<Request>) {
                 if constexpr (!is_notice(Request::verb))
                   outcome = read_reply(bytes, message.emplace<typename Request::reply_type>());
               });
  if (!outcome)
    return fail(errc::protocol, "a KV notice has no reply");
  TOWPATH_CHECK(*outcome);
  return {std::move(message)};
}

result<members_notice> decode_members_notice(std::span<const std::byte> bytes) {
  members_slots slots;
  TOWPATH_CHECK(read_reply(bytes, slots));
  return members_notice{slots.locations.owner, std::move(slots.holders), slots.limited};
}

} // namespace towpath::kv
