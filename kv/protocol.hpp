#pragma once

#include <towpath/core/wire.hpp>
#include <towpath/kv/kv_call.hpp>
#include <towpath/messages/location.hpp>
#include <towpath/messages/purge_record.hpp>

// The frames between a client and the leader. docs/formats.md describes them.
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
  // The rest are notices.
  release = 32,
  report_damage = 33,
  heartbeat = 34,
};

std::string_view to_string(wire_verb verb);

/// Whose blocks these are, and their size.
struct block_space {
  std::string model;
  std::string revision;
  std::string tenant;
  std::uint64_t block_bytes = 0;
  std::uint32_t cells = 0;

  auto operator<=>(const block_space&) const = default;
};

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

/// Each verb uses the fields that it needs. A lease's id is the call that asked for it.
struct request {
  wire_verb verb = wire_verb::heartbeat;
  std::uint8_t chained = 0;
  std::uint32_t timeout_ms = 0;
  lease_id lease{};
  block_space space;
  /// The cells that the client moves, in rising order.
  std::vector<std::uint32_t> part;
  std::vector<block_key> keys;
  /// None or one.
  std::vector<block_key> parent;
  /// For `commit`: one for each cell of the part, for each leased block.
  std::vector<std::uint64_t> checksums;
  /// For `report_damage`: a position in the lease.
  std::uint32_t damaged = 0;
  call_round round = call_round::first;
  /// After the first round: what the first reply had.
  std::uint64_t purges = 0;
  /// For `pin`: whether the client would come back for the rest, and so takes an early answer.
  std::uint8_t streaming = 0;
  /// For `pin` and `place`: the tier that must have the blocks. Empty means any.
  std::string from_tier;
  /// For `place`. `allocate` only checks that it exists.
  std::string to_tier;
  /// For `join` and `acknowledge`.
  std::string group;
  kv_rank rank;
  locate_purpose purpose{};
  /// For `allocate`: how many leading blocks the cluster has, which need not be stored again.
  std::uint32_t cached = 0;
  std::string request_id;
  /// For `pin`: whether the client would read from the disk tier's files into its GPU itself.
  std::uint8_t reads_files = 0;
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
  // Only the answer to a lookup has these, in which `whole` means memory.
  on_disk = 3,
  in_s3 = 4,
};

struct reply {
  /// Its code is zero after a success.
  error failure{errc{}};
  std::uint32_t blocks = 0;
  /// For `allocate`: the blocks that got no room, and whether the client's own limit was the cause.
  /// For `commit`: those that were removed in the meantime.
  std::uint32_t refused = 0;
  std::uint8_t limited = 0;
  /// If not zero, an onward round can go on after this many keys.
  std::uint32_t onward = 0;
  /// How many purges the node has made, so that a later round can tell if one came between.
  std::uint64_t purges = 0;
  /// How often the holder of a lease must be heard from.
  std::uint32_t heartbeat_ms = 0;
  /// For `probe`, and for a `lookup` or the `locate` before one.
  std::vector<block_state> states;
  /// For `allocate`: which of the keys were leased.
  std::vector<std::uint32_t> leased;
  /// For `pin`: as in `commit`, in the form of `seal`.
  std::vector<std::uint64_t> checksums;
  location_list locations;
  /// For `locate`, with the node itself first. The node's notice, which it sends first and after
  /// each change, lists the other members as `holders`, and has the node as `locations.owner`.
  std::vector<incarnation> holders;
  std::vector<std::string> addresses;
  std::vector<holder_run> runs;
  /// For `pin` with `reads_files`: instead of `locations`, and with no lease.
  file_locations files;
};

/// Where the node that answered a lookup has the block at this position.
kv_source source_in(const reply& answer, std::size_t at);

/// A checksum as the leader keeps it. The values 0 and 1 stay free for cells that have none.
constexpr std::uint64_t seal(std::uint64_t checksum) {
  return checksum | 2U;
}

/// Refuses a call that is past the stated limits.
status check_call_size(std::size_t blocks, std::size_t cells_per_block);

byte_buffer encode(const request& message);
byte_buffer encode(const reply& message);

/// Checks everything that can be checked without the leader's state.
result<request> decode_request(std::span<const std::byte> bytes);
result<reply> decode_reply(std::span<const std::byte> bytes);

} // namespace towpath::kv
