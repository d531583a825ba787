#pragma once

#include <towpath/core/result.hpp>
#include <towpath/messages/frame.hpp>
#include <towpath/messages/purge_record.hpp>

// The verbs of the control port, and the JSON of their replies.
namespace towpath::control {

inline constexpr std::uint32_t version = 1;

/// Each of these three has the node ask all members with the verb after it.
inline constexpr const char* status_verb = "status";
inline constexpr const char* node_status_verb = "status.node";
inline constexpr const char* purge_verb = "kv.purge";
inline constexpr const char* node_purge_verb = "kv.purge.node";
inline constexpr const char* expert_hosts_verb = "experts.hosts";
inline constexpr const char* expert_model_verb = "experts.model";

/// Its body is `peer_versions`, and its reply a `peer_ticket`.
inline constexpr const char* join_verb = "cluster.attach";

/// Its body is an `expert_change`, and its reply a count.
inline constexpr const char* change_experts_verb = "experts.change";

/// These ask the KV leader, an expert host and a relay for a ticket. Their body is a
/// `ticket_request`.
inline constexpr const char* attach_verb = "kv.attach";
inline constexpr const char* experts_verb = "experts.attach";
inline constexpr const char* relay_verb = "relay.attach";

struct ticket_request {
  /// Who must answer. For a node, zero means any run of it.
  incarnation sender{};
  std::string transport;
  /// The client's `machine_id`, if it knows it.
  std::string machine;
};

std::string encode_ticket_request(const ticket_request& asked);
result<ticket_request> decode_ticket_request(const std::string& body);

struct expert_change {
  bool load = true;
  std::string layers;
  std::string ids;
};

std::string encode_expert_change(const expert_change& change);
result<expert_change> decode_expert_change(const std::string& body);

struct peer_versions {
  std::uint16_t own = 0;
  std::uint16_t oldest = 0;
};

std::string encode_versions(peer_versions versions);
result<peer_versions> decode_versions(const std::string& body);

struct peer_ticket {
  incarnation id{};
  channel_ticket ticket;
};

std::string encode_peer_ticket(const peer_ticket& made);
result<peer_ticket> decode_peer_ticket(const std::string& body);

/// Each is an address, which is empty for the node that was asked, and a model's name.
using expert_hosts = std::vector<std::pair<std::string, std::string>>;

std::string encode_expert_hosts(const expert_hosts& hosts);
result<expert_hosts> decode_expert_hosts(const std::string& body);

std::string encode_ticket(const channel_ticket& ticket);
result<channel_ticket> decode_ticket(const std::string& body);

/// Only a member says when it was made.
std::string encode_purge(const purge_record& purge);
result<purge_record> decode_purge(const std::string& body);

std::string encode_purged(const purge_counts& counts);
result<purge_counts> decode_purged(const std::string& body);

} // namespace towpath::control
