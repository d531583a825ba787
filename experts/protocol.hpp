#pragma once

#include <towpath/core/dtype.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/experts/weights/expert.hpp>

// The frames between a router and a host. docs/formats.md describes them.
namespace towpath::detail::experts {

inline constexpr std::uint16_t protocol_version = 1;

struct model_identity {
  std::string name;
  std::uint64_t fingerprint = 0;
  std::uint32_t hidden = 0;
  std::uint32_t experts_per_layer = 0;
  /// Those that have experts, in rising order.
  std::vector<std::uint32_t> layers;
};

struct held_expert {
  expert_id id;
  std::uint64_t fingerprint = 0;
};

/// A host's notice when a channel opens, and whenever its experts change.
struct catalogue {
  model_identity model;
  /// Hosts with the same one give the same bits.
  std::string numerics;
  std::vector<held_expert> experts;
  /// In a cluster: its own address, and then those of its model's other hosts.
  std::vector<std::string> peers;
  /// Only for an engine's own checkpoint, and never sent: what hosts with some files announce.
  std::uint64_t outline = 0;
};

/// A router's request. Its notice, which is empty, withdraws the request with that call number.
struct forward_request {
  dtype type = dtype::f32;
  std::uint32_t layer = 0;
  std::uint32_t hidden = 0;
  std::uint32_t timeout_ms = 0;
  /// The sum of the fingerprints that the rows' experts should have.
  std::uint64_t weights = 0;
  /// For each row: which of the tokens, and which expert.
  std::vector<std::uint32_t> tokens;
  std::vector<std::uint32_t> experts;
  /// The tokens, which end the payload.
  std::span<const std::byte> x;
  std::string request_id;
};

/// Every request gets one, also if it was withdrawn.
struct forward_reply {
  /// The `cost_of` what the host has yet to do for others.
  std::uint32_t backlog = 0;
  /// One unweighted row for each of the request's, or the failure.
  result<std::span<const std::byte>> rows;
};

inline constexpr std::size_t reply_header_bytes = 8;

/// Streaming an expert's weights takes about as long as six more rows.
constexpr std::uint64_t cost_of(std::size_t experts, std::size_t rows) {
  return 6 * experts + rows;
}

byte_buffer encode(const catalogue& message);

/// With `x_bytes` of room at its end, for the caller to fill.
byte_buffer encode(const forward_request& message, std::size_t x_bytes);

/// Fills in the header of a payload whose rows are in place.
void seal_reply(byte_buffer& payload, std::uint32_t backlog);
byte_buffer encode_refusal(const error& reason, std::uint32_t backlog);

/// Each checks all that needs no state. Spans point into `bytes`.
result<catalogue> decode_catalogue(std::span<const std::byte> bytes);
result<forward_request> decode_request(std::span<const std::byte> bytes);
forward_reply decode_reply(std::span<const std::byte> bytes);

} // namespace towpath::detail::experts
