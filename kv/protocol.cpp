#include <towpath/kv/protocol.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/kv/limits.hpp>

#include <algorithm>
#include <array>
#include <numeric>

namespace towpath::kv {
namespace {

template <class Visitor, class Message>
void visit_fields(Visitor& visit, Message& m) {
  if constexpr (std::is_same_v<std::remove_const_t<Message>, request>)
    visit(m.verb, m.chained, m.timeout_ms, m.lease, m.space.model, m.space.revision, m.space.tenant,
          m.space.block_bytes, m.space.cells, m.part, m.keys, m.parent, m.checksums, m.damaged,
          m.round, m.purges, m.streaming, m.from_tier, m.to_tier, m.group, m.rank, m.purpose,
          m.cached, m.request_id, m.reads_files);
  else
    visit(m.failure.code, m.failure.message, m.blocks, m.refused, m.limited, m.onward, m.purges,
          m.heartbeat_ms, m.states, m.leased, m.checksums, m.locations.owner, m.locations.locations,
          m.locations.extents, m.holders, m.addresses, m.runs, m.files.paths, m.files.blocks,
          m.files.runs, m.files.threads);
}

template <class Message>
byte_buffer write_message(const Message& message) {
  wire_writer write;
  write(protocol_version);
  visit_fields(write, message);
  return write.take();
}

template <class Message>
result<Message> read_message(std::span<const std::byte> bytes) {
  wire_reader read{bytes};
  std::uint16_t version = 0;
  read(version);
  if (read.ok() && version != protocol_version)
    return fail(errc::protocol, "KV protocol versions {} and {} cannot talk to each other", version,
                protocol_version);
  Message message;
  visit_fields(read, message);
  if (!read.complete())
    return fail(errc::protocol, "a KV frame of {} bytes is malformed", bytes.size());
  return message;
}

bool has_valid_part(const request& message) {
  const auto& space = message.space;
  const auto& part = message.part;
  return is_valid(space) && !part.empty() && part.back() < space.cells &&
         std::ranges::adjacent_find(part, std::greater_equal{}) == part.end();
}

} // namespace

std::string_view to_string(wire_verb verb) {
  constexpr std::array<std::string_view, 11> names{"lookup",   "probe",       "remove", "pin",
                                                   "allocate", "commit",      "place",  "flush",
                                                   "join",     "acknowledge", "locate"};
  const auto at = static_cast<std::size_t>(verb) - 1;
  return at < names.size() ? names[at] : "notice";
}

bool is_valid(const block_space& space) {
  return space.block_bytes != 0 && space.block_bytes <= max_block_bytes && space.cells != 0 &&
         space.cells <= max_cells &&
         std::max({space.model.size(), space.revision.size(), space.tenant.size()}) <=
             max_name_bytes;
}

bool matches(const purge_filter& filter, const block_space& space) {
  return filter.tenant.value_or(space.tenant) == space.tenant &&
         (!filter.model || *filter.model == space.model ||
          *filter.model == space.model + '@' + space.revision);
}

bool matches(std::span<const purge_record> purges, const block_space& space, wall_time written_at) {
  return std::ranges::any_of(purges, [&](const purge_record& each) {
    return written_at <= each.made_at && matches(each.filter, space);
  });
}

std::span<const std::uint32_t> all_cells(const block_space& space) {
  static const auto numbers = [] {
    std::array<std::uint32_t, max_cells> all{};
    std::iota(all.begin(), all.end(), 0U);
    return all;
  }();
  return std::span{numbers}.first(space.cells);
}

kv_source source_in(const reply& answer, std::size_t at) {
  const auto state = at < answer.states.size() ? answer.states[at] : block_state::absent;
  return state == block_state::whole     ? kv_source::memory
         : state == block_state::on_disk ? kv_source::disk
         : state == block_state::in_s3   ? kv_source::s3
                                         : kv_source::unknown;
}

status check_call_size(std::size_t blocks, std::size_t cells_per_block) {
  const auto most =
      std::min(max_blocks_per_call, max_cells_per_call / std::max<std::size_t>(cells_per_block, 1));
  if (blocks > most)
    return fail(errc::invalid_argument, "the request has {} blocks; the limit for this model is {}",
                blocks, most);
  return {};
}

byte_buffer encode(const request& message) {
  return write_message(message);
}

byte_buffer encode(const reply& message) {
  return write_message(message);
}

result<request> decode_request(std::span<const std::byte> bytes) {
  TOWPATH_TRY(message, read_message<request>(bytes));
  const auto& space = message.space;
  const auto verb = message.verb;
  const bool known = (verb >= wire_verb::lookup && verb <= wire_verb::locate) ||
                     (verb >= wire_verb::release && verb <= wire_verb::heartbeat);
  const bool moves_bytes =
      verb == wire_verb::pin || verb == wire_verb::allocate || verb == wire_verb::place;
  if (!known || message.parent.size() > 1 || message.round > call_round::onward ||
      std::max({space.model.size(), space.revision.size(), space.tenant.size(),
                message.group.size(), message.request_id.size()}) > max_name_bytes ||
      message.rank.rank >= message.rank.world_size || (moves_bytes && !has_valid_part(message)))
    return fail(errc::protocol, "a KV request has a field out of range");
  TOWPATH_CHECK(check_call_size(message.keys.size(), message.part.size()));
  return std::move(message);
}

result<reply> decode_reply(std::span<const std::byte> bytes) {
  return read_message<reply>(bytes);
}

} // namespace towpath::kv
