#pragma once

#include <towpath/core/wire.hpp>
#include <towpath/kv/block_space.hpp>
#include <towpath/kv/kv_call.hpp>
#include <towpath/messages/location.hpp>
#include <towpath/messages/miss_reason.hpp>
#include <towpath/messages/purge_record.hpp>

#include <variant>

// The messages between a client and the leader: a request and a reply for each verb.
// docs/formats.md describes their bytes.
namespace towpath::kv {

inline constexpr std::uint16_t protocol_version = 1;

enum class wire_verb : std::uint8_t {
  lookup = 1,
  probe = 2,
  remove = 3,
  pin = 4,
  allocate = 5,
  commit = 6,
  place = 7,
  flush = 8,
  join = 9,
  acknowledge = 10,
  locate = 11,
  watch = 12,
  find_places = 13,
  // The rest are notices.
  release = 32,
  report_damage = 33,
  heartbeat = 34,
  report_shortfall = 35,
  report_stop = 36,
};

std::string_view to_string(wire_verb verb);

/// A notice gets no reply.
constexpr bool is_notice(wire_verb verb) {
  return verb >= wire_verb::release;
}

/// Whether the model, the revision and the tenant are no longer than their limit.
bool has_valid_names(const block_space& space);

/// Whether it is within the limits that a client is held to.
bool is_valid(const block_space& space);

bool matches(const purge_filter& filter, const block_space& space);

/// Whether any of the purges takes a block.
bool matches(std::span<const purge_record> purges, const block_space& space, wall_time written_at);

/// The part that has all of a block.
std::span<const std::uint32_t> all_cells(const block_space& space);

/// Where a request stands in a call that takes several.
enum class call_round : std::uint8_t {
  first = 0,
  /// The same keys again.
  again = 1,
  /// The keys that follow those of an earlier round, whose blocks it may evict from memory.
  onward = 2,
};

/// What a `locate` comes before.
enum class locate_purpose : std::uint8_t {
  /// It needs all holders, even if the node itself has every block.
  survey = 0,
  /// The holders start to read from their slower tiers.
  lookup = 1,
  /// The policies count it as a use.
  load = 2,
  other = 3,
};

/// The keys from `first` up to `end`, which one node holds.
struct holder_run {
  /// An index into the reply's holders.
  std::uint32_t holder = 0;
  std::uint32_t first = 0;
  std::uint32_t end = 0;
};

/// Whole pages of a file.
struct page_run {
  std::uint32_t first = 0;
  std::uint32_t count = 0;
};

/// Where blocks lie on disk. They may be overwritten at any time, which their checksums show.
struct file_locations {
  struct block {
    /// An index into `paths`, and how many of `runs` are this block's.
    std::uint32_t file = 0;
    std::uint32_t runs = 0;
  };

  std::vector<std::string> paths;
  std::vector<block> blocks;
  std::vector<page_run> runs;
  /// How many reads should be under way at once.
  std::uint32_t threads = 0;
};

enum class block_state : std::uint8_t {
  absent = 0,
  being_stored = 1,
  whole = 2,
  // Only the answers that name a block's tier have these, and in them `whole` means memory.
  on_disk = 3,
  in_s3 = 4,
  in_another_tier = 5,
};

struct lookup_reply {
  std::uint32_t blocks = 0;
  /// Where each of those blocks is. A node of the first release leaves this empty.
  std::vector<block_state> states;
};

/// Counts the leading cached blocks, and starts to read those that memory lacks.
struct lookup_request {
  static constexpr auto verb = wire_verb::lookup;
  using reply_type = lookup_reply;
  std::vector<block_key> keys;
  std::uint8_t chained = 0;
  std::string request_id;
  /// Only for the node's figures.
  block_space space;
};

struct probe_reply {
  std::vector<block_state> states;
};

/// Asks for the state of each key.
struct probe_request {
  static constexpr auto verb = wire_verb::probe;
  using reply_type = probe_reply;
  std::vector<block_key> keys;
  std::string request_id;
};

struct remove_reply {
  std::uint32_t blocks = 0;
};

struct remove_request {
  static constexpr auto verb = wire_verb::remove;
  using reply_type = remove_reply;
  std::vector<block_key> keys;
  std::string request_id;
};

/// What the three requests that move blocks have in common.
struct block_request {
  std::vector<block_key> keys;
  /// The key before the first, if there is one.
  std::vector<block_key> parent;
  /// Whether each key is the parent of the next.
  std::uint8_t chained = 0;
  block_space space;
  /// The cells that the client moves, in rising order.
  std::vector<std::uint32_t> part;
  std::uint32_t timeout_ms = 0;
  std::string request_id;
};

struct pin_reply {
  std::uint32_t blocks = 0;
  /// If not zero, an onward round can go on after this many keys.
  std::uint32_t onward = 0;
  /// How often the holder of the lease must be heard from.
  std::uint32_t heartbeat_ms = 0;
  /// One for each cell of the part, for each block, in the form of `seal`.
  std::vector<std::uint64_t> checksums;
  location_list locations;
  /// After `reads_files`, this may stand in for `locations`. There is no lease then.
  file_locations files;
  /// How many leading blocks the node's figures take the whole load to find.
  std::uint32_t promised = 0;
};

/// Leases the leading cached blocks for reading. A lease's id is the call that asked for it.
struct pin_request : block_request {
  static constexpr auto verb = wire_verb::pin;
  using reply_type = pin_reply;
  call_round round = call_round::first;
  /// The tier that must have the blocks. Empty means any.
  std::string from_tier;
  /// Whether the client would come back for the rest, and so takes an early answer.
  std::uint8_t streaming = 0;
  /// Whether the client would read from the disk tier's files into its GPU itself.
  std::uint8_t reads_files = 0;
  /// With `other`, another rank's load stands for this one in the node's figures.
  locate_purpose purpose{};
};

struct allocate_reply {
  std::uint32_t blocks = 0;
  /// The blocks that got no room, and whether the client's own limit was the cause.
  std::uint32_t refused = 0;
  std::uint8_t limited = 0;
  /// As in `pin_reply`.
  std::uint32_t onward = 0;
  std::uint32_t heartbeat_ms = 0;
  /// How many purges the node has made, so that a later round can tell if one came between.
  std::uint64_t purges = 0;
  /// The positions of the keys that were leased.
  std::vector<std::uint32_t> leased;
  location_list locations;
};

/// Leases room for writing the blocks that are not cached yet.
struct allocate_request : block_request {
  static constexpr auto verb = wire_verb::allocate;
  using reply_type = allocate_reply;
  call_round round = call_round::first;
  /// After the first round: what the first reply had.
  std::uint64_t purges = 0;
  /// How many leading blocks the cluster has, which need not be stored again.
  std::uint32_t cached = 0;
  /// The tier that a later `place` will name. The leader only checks that it exists.
  std::string to_tier;
};

struct commit_reply {
  std::uint32_t blocks = 0;
  /// The blocks that were removed while the client wrote them.
  std::uint32_t refused = 0;
};

/// Makes the written blocks visible, and ends their lease.
struct commit_request {
  static constexpr auto verb = wire_verb::commit;
  using reply_type = commit_reply;
  lease_id lease{};
  /// One for each cell of the part, for each leased block.
  std::vector<std::uint64_t> checksums;
};

struct place_reply {
  std::uint32_t blocks = 0;
  /// As in `pin_reply`.
  std::uint32_t onward = 0;
};

/// Has `to_tier` hold the leading cached blocks.
struct place_request : block_request {
  static constexpr auto verb = wire_verb::place;
  using reply_type = place_reply;
  /// As in `pin_request`.
  std::string from_tier;
  std::string to_tier;
};

struct flush_reply {};

/// Waits until the slower tiers have made all stored blocks durable.
struct flush_request {
  static constexpr auto verb = wire_verb::flush;
  using reply_type = flush_reply;
  std::string request_id;
};

struct join_reply {};

/// Waits until every rank of the group has joined.
struct join_request {
  static constexpr auto verb = wire_verb::join;
  using reply_type = join_reply;
  std::string group;
  kv_rank rank;
  block_space space;
  std::uint32_t timeout_ms = 0;
  std::string request_id;
};

struct acknowledge_reply {};

/// Waits until every rank of the group has seen the reply to its `join`.
struct acknowledge_request {
  static constexpr auto verb = wire_verb::acknowledge;
  using reply_type = acknowledge_reply;
  std::string group;
  kv_rank rank;
  std::uint32_t timeout_ms = 0;
  std::string request_id;
};

struct locate_reply {
  /// The node that answers comes first.
  std::vector<incarnation> holders;
  std::vector<std::string> addresses;
  std::vector<holder_run> runs;
  /// Before a lookup: where the node that answers has each block.
  std::vector<block_state> states;
};

/// Asks which nodes of the cluster hold the keys.
struct locate_request {
  static constexpr auto verb = wire_verb::locate;
  using reply_type = locate_reply;
  std::vector<block_key> keys;
  locate_purpose purpose{};
  std::uint32_t timeout_ms = 0;
  std::string request_id;
  /// Only for the node's figures.
  block_space space;
};

struct watch_reply {
  /// For the next request.
  std::uint64_t cursor = 0;
  /// Whether changes are missing, so that the client has to ask for the places of its keys.
  std::uint8_t has_gap = 0;
  /// The tags of keys, each with where the node then had the block.
  std::vector<std::uint64_t> tags;
  std::vector<block_state> states;
};

/// Asks which blocks the node has got, lost or moved since an earlier reply.
struct watch_request {
  static constexpr auto verb = wire_verb::watch;
  using reply_type = watch_reply;
  std::uint64_t cursor = 0;
};

struct places_reply {
  std::vector<block_state> states;
};

/// Asks for the fastest tier of the node itself that has each block.
struct places_request {
  static constexpr auto verb = wire_verb::find_places;
  using reply_type = places_reply;
  std::vector<block_key> keys;
};

/// Ends a lease, or withdraws the request that still waits under its id.
struct release_notice {
  static constexpr auto verb = wire_verb::release;
  lease_id lease{};
};

/// A pinned block has failed its checksum.
struct damage_notice {
  static constexpr auto verb = wire_verb::report_damage;
  lease_id lease{};
  /// A position in the lease.
  std::uint32_t damaged = 0;
};

struct heartbeat_notice {
  static constexpr auto verb = wire_verb::heartbeat;
};

/// A load has got fewer blocks than the node had counted as found.
struct shortfall_notice {
  static constexpr auto verb = wire_verb::report_shortfall;
  block_space space;
  /// The first block that it did not get.
  std::vector<block_key> keys;
  std::uint32_t missed = 0;
  /// A `miss_reason`. With `never_seen`, the node finds out why.
  std::uint32_t reason = 0;
};

/// The answer to the request with these keys has ended.
struct stop_notice {
  static constexpr auto verb = wire_verb::report_stop;
  std::vector<block_key> keys;
  /// A `stop_reason`.
  std::uint32_t reason = 0;
};

/// The node's first frame to a client, and one after each change of the cluster.
struct members_notice {
  /// A node of the first release leaves this zero.
  incarnation node{};
  std::vector<incarnation> others;
  /// Whether it takes the last two notices. A node of the first release would drop the client.
  std::uint8_t takes_reports = 0;
};

using request =
    std::variant<lookup_request, probe_request, remove_request, pin_request, allocate_request,
                 commit_request, place_request, flush_request, join_request, acknowledge_request,
                 locate_request, watch_request, places_request, release_notice, damage_notice,
                 heartbeat_notice, shortfall_notice, stop_notice>;

using reply = std::variant<lookup_reply, probe_reply, remove_reply, pin_reply, allocate_reply,
                           commit_reply, place_reply, flush_reply, join_reply, acknowledge_reply,
                           locate_reply, watch_reply, places_reply>;

wire_verb verb_of(const request& message);

/// Where the node that answered a lookup with `states` has the block at this position.
kv_source source_in(std::span<const block_state> states, std::size_t at);

/// A checksum as the leader keeps it. The values 0 and 1 stay free for cells that have none.
constexpr std::uint64_t seal(std::uint64_t checksum) {
  return checksum | 2U;
}

/// Refuses a call that is past the stated limits.
status check_call_size(std::size_t blocks, std::size_t cells_per_block);

byte_buffer encode(const request& message);
byte_buffer encode_reply(const result<reply>& message);
byte_buffer encode(const members_notice& message);

/// Checks everything that can be checked without the leader's state.
result<request> decode_request(std::span<const std::byte> bytes);

/// A reply does not name its verb, so the caller says what it asked. Fails with the node's own
/// error if that refused the request.
result<reply> decode_reply(wire_verb asked, std::span<const std::byte> bytes);

result<members_notice> decode_members_notice(std::span<const std::byte> bytes);

} // namespace towpath::kv
