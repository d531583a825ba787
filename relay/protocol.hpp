#pragma once

#include <towpath/core/ids.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/messages/pull.hpp>
#include <towpath/transports/relay_limits.hpp>

// The frames between a receiver and a sender. docs/formats.md describes them.
namespace towpath::detail::relay {

inline constexpr std::uint16_t protocol_version = 1;

/// A put up to this size travels inside the reply to `open`.
inline constexpr std::uint64_t inline_bytes = 32 << 10;

/// Tensors in a pool start at multiples of this.
inline constexpr std::uint64_t pool_alignment = 256;

enum class verb : std::uint8_t {
  open = 1,
  /// Waits until more than `have` bytes are staged.
  more = 2,
  /// Asks whether the put was still live when the copy ended.
  confirm = 3,
  // The rest are notices.
  received = 4,
  abandon = 5,
  /// A receiver sends it when its link opens, and in answer to the sender's. The first release
  /// ignores it.
  alive = 6,
  /// Asks where the sender's slots are, and for a number to claim them by. `have` is the version of
  /// their layout. The first release refuses it.
  join = 7,
};

enum class read_mode : std::uint8_t {
  copy = 0,
  staged_copy = 1,
  borrow = 2,
  /// Staged if the put has the room, since that is faster. Only for a sender that has been joined.
  faster_copy = 3,
};

struct request {
  verb wanted = verb::open;
  read_mode mode = read_mode::copy;
  std::uint32_t rank = 0;
  std::uint64_t put = 0;
  std::uint64_t secret = 0;
  /// Together these name one get, across reconnections.
  incarnation receiver{};
  std::uint64_t get = 0;
  std::uint64_t have = 0;
  /// Zero from a receiver whose actor cannot write its tensors, since they are on a GPU.
  std::uint8_t takes_bytes = 1;
};

struct reply {
  /// Its code is zero after a success. The message then says why the sender has had to stage, if it
  /// has, which the first release ignores.
  error failure{errc{}};
  /// How much of the packed tensors can be read.
  std::uint64_t ready = 0;
  std::uint8_t has_bytes = 0;
  byte_buffer bytes;
  std::vector<remote_tensor> tensors;
};

/// Where each tensor starts when they are packed, and then where the last one ends.
template <class Tensors>
std::vector<std::uint64_t> packed_offsets(const Tensors& tensors) {
  std::vector<std::uint64_t> offsets;
  offsets.reserve(tensors.size() + 1);
  offsets.push_back(0);
  for (const auto& each : tensors) {
    offsets.back() += -offsets.back() % pool_alignment;
    // Saturates, so that absurd sizes stay absurd.
    offsets.push_back(std::min(offsets.back() + each.bytes(), std::uint64_t{1} << 62U));
  }
  return offsets;
}

/// What `more` and `confirm` fail with if the bytes have moved, so that the get has to start again.
inline constexpr errc bytes_moved = errc::io;

/// The message of a reply that offers tensors in place although the receiver asked for staging.
inline constexpr std::string_view too_large_to_stage =
    "the put does not fit the sender's pool, so it cannot be staged; raise credits or slot_size_mb";

byte_buffer encode(const request& message);
byte_buffer encode(const reply& message);
result<request> decode_request(std::span<const std::byte> bytes);
result<reply> decode_reply(std::span<const std::byte> bytes);

} // namespace towpath::detail::relay
