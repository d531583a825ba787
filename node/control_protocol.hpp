#pragma once

#include <towpath/core/result.hpp>
#include <towpath/experts/expert_settings.hpp>
#include <towpath/messages/cache_stats.hpp>
#include <towpath/messages/expert_stats.hpp>
#include <towpath/messages/frame.hpp>
#include <towpath/messages/purge.hpp>

// The verbs of the control port, and the JSON of their replies.
namespace towpath::control {

inline constexpr std::uint32_t version = 1;

/// Asks for a ticket to the KV leader.
inline constexpr const char* attach_verb = "kv.attach";
inline constexpr const char* status_verb = "status";
inline constexpr const char* purge_verb = "kv.purge";

/// Its body is an `expert_change`, and its reply a count.
inline constexpr const char* change_experts_verb = "experts.change";

/// These two ask an expert host and a relay for a ticket. Their body is a `ticket_wish`.
inline constexpr const char* experts_verb = "experts.attach";
inline constexpr const char* relay_verb = "relay.attach";

struct ticket_wish {
  /// Only a relay checks it.
  incarnation sender{};
  std::string transport;
};

std::string encode_ticket_wish(const ticket_wish& wish);
result<ticket_wish> decode_ticket_wish(const std::string& body);

struct expert_change {
  bool load = true;
  expert_selection which;
};

std::string encode_expert_change(const expert_change& change);
result<expert_change> decode_expert_change(const std::string& body);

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

std::string encode_status(const node_identity& node, const cache_stats& cache,
                          const expert_stats* experts = nullptr);

} // namespace towpath::control
