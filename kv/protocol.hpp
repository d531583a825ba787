#pragma once

#include <towpath/core/wire.hpp>
#include <towpath/kv/kv_keys.hpp>
#include <towpath/messages/location.hpp>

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
  // The rest are notices.
  release = 7,
  report_damage = 8,
  heartbeat = 9,
};

/// Whose blocks these are, and their size.
struct block_space {
  std::string model;
  std::string revision;
  std::string tenant;
  std::uint64_t block_bytes = 0;
  std::uint32_t cells = 0;

  auto operator<=>(const block_space&) const = default;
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
};

enum class block_state : std::uint8_t { absent = 0, being_stored = 1, whole = 2 };

struct reply {
  /// Its code is zero after a success.
  error failure{errc{}};
  std::uint32_t blocks = 0;
  /// For `allocate`: the blocks that got no room, and whether the client's own limit was the cause.
  std::uint32_t refused = 0;
  std::uint8_t limited = 0;
  /// How often the holder of a lease must be heard from.
  std::uint32_t heartbeat_ms = 0;
  /// For `probe`.
  std::vector<block_state> states;
  /// For `allocate`: which of the keys were leased.
  std::vector<std::uint32_t> leased;
  /// For `pin`: as in `commit`, in the form of `seal`.
  std::vector<std::uint64_t> checksums;
  location_list locations;
};

/// A checksum as the leader keeps it. The values 0 and 1 stay free for cells that have none.
constexpr std::uint64_t seal(std::uint64_t checksum) {
  return checksum | 2U;
}

/// Refuses a call that is past the stated limits.
status check_call_size(std::size_t blocks, std::size_t cells_a_block);

byte_buffer encode(const request& message);
byte_buffer encode(const reply& message);

/// Checks everything that can be checked without the leader's state.
result<request> decode_request(std::span<const std::byte> bytes);
result<reply> decode_reply(std::span<const std::byte> bytes);

} // namespace towpath::kv
