#pragma once

#include <towpath/messages/cache_stats.hpp>
#include <towpath/messages/cluster_actor.hpp>
#include <towpath/messages/expert_stats.hpp>

// The JSON of `towpath status`, from which the metrics and the page are made too.
namespace towpath {

struct node_identity {
  incarnation id{};
  /// Empty for a node with no such port.
  std::string address;
  std::string http_address;
};

/// One node's. `experts` may be null.
std::string encode_node_status(const node_identity& node, std::string_view state,
                               const cache_stats& cache, const expert_stats* experts);

/// `own`, with the other members as their answers to that describe them, and with the totals.
std::string encode_cluster_status(const std::string& own, const member_answers& others);

} // namespace towpath
