#pragma once

#include <towpath/core/result.hpp>
#include <towpath/messages/cache_stats.hpp>
#include <towpath/messages/frame.hpp>
#include <towpath/messages/purge.hpp>

// The verbs of the control port, and the JSON of their replies.
namespace towpath::control {

inline constexpr std::uint32_t version = 1;

/// Asks for a ticket to the KV leader.
inline constexpr const char* attach_verb = "kv.attach";
inline constexpr const char* status_verb = "status";
inline constexpr const char* purge_verb = "kv.purge";

/// Asks a relay for a ticket. Its body is a `relay_wish`.
inline constexpr const char* relay_verb = "relay.attach";

struct relay_wish {
  incarnation sender{};
  std::string transport;
};

std::string encode_relay_wish(const relay_wish& wish);
result<relay_wish> decode_relay_wish(const std::string& body);

struct node_identity {
  incarnation id{};
  /// Empty for a node with no control port.
  std::string address;
};

std::string encode_ticket(const channel_ticket& ticket);
result<channel_ticket> decode_ticket(const std::string& body);

std::string encode_purge(const purge_filter& filter);
result<purge_filter> decode_purge(const std::string& body);

std::string encode_purged(const purge_counts& counts);
result<purge_counts> decode_purged(const std::string& body);

std::string encode_status(const node_identity& node, const cache_stats& cache);

} // namespace towpath::control
