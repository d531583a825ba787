#pragma once

#include <towpath/kv/protocol.hpp>

// What two leaders say to each other to move blocks. docs/formats.md describes it.
//
// A handover is an `offer`, after which the receiver reads the bytes over a data path; `copied`;
// `confirm`; and `kept`. The third step is there for purges: a block that the sender still has
// after the receiver has made room for it will be found by any later purge on either node.
namespace towpath::kv::peers {

inline constexpr std::uint16_t placement_version = 1;

/// Why blocks are offered.
enum class motive : std::uint8_t { hot, full, drain };

/// How the sender's memory stands. The first one also shows that it knows this protocol.
struct report {
  std::uint64_t memory_bytes = 0;
  std::uint64_t free_bytes = 0;
  /// Of its largest tier, or zero if that is shared.
  std::uint64_t own_tier_bytes = 0;
  /// The median of how long its blocks have gone unused.
  std::uint32_t idle_ms = 0;
  std::uint32_t takes_blocks = 0;
};

struct offer {
  std::uint64_t number = 0;
  motive why{};
  /// The receiver evicts for these blocks only if most of its own have been idle for longer.
  std::uint32_t bar_ms = 0;
  block_space space;
  /// Parents come before their children. A block with none has all zeros.
  std::vector<block_key> keys;
  std::vector<block_key> parents;
  std::vector<std::uint32_t> idle_ms;
  /// Those of all cells, for each block.
  std::vector<std::uint64_t> checksums;
  location_list locations;
};

struct copied {
  std::uint64_t number = 0;
};

struct confirm {
  static constexpr std::uint64_t gone = UINT64_MAX;

  std::uint64_t number = 0;
  /// How long ago each block was written, or `gone`. Empty if the sender has given up.
  std::vector<std::uint64_t> ages_ms;
};

enum class taken : std::uint8_t { no, had_it, stored };

struct kept {
  std::uint64_t number = 0;
  std::vector<taken> blocks;
  /// Why it could not read them, if it could not.
  std::string problem;
};

/// Copies that have cooled, or blocks that a client has removed from the sender.
struct drop {
  std::uint8_t was_removed = 0;
  std::vector<block_key> keys;
};

/// A request has used a prefix up to some block, and the receiver holds a stretch of it.
struct branch {
  /// The tag of the prefix's last key, and that of the next key. Zero if the request ends there.
  std::uint64_t junction = 0;
  std::uint64_t next = 0;
  /// The stretch's last key, and its length.
  block_key tip;
  std::uint64_t blocks = 0;
};

/// A client's `stop_notice`.
struct stopped {
  std::uint32_t reason = 0;
  std::vector<block_key> keys;
};

/// The position of a type here is its number on the wire.
using message = std::variant<report, offer, copied, confirm, kept, drop, branch, stopped>;

byte_buffer encode(const message& content);

/// Checks everything that can be checked without the leader's state.
result<message> decode_message(std::span<const std::byte> bytes);

} // namespace towpath::kv::peers
