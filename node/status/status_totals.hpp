#pragma once

#include <nlohmann/json.hpp>

#include <map>
#include <set>

namespace towpath {

/// The `cluster` part of the status: all members' figures together.
class status_totals {
public:
  /// Takes one node's document. A node of an earlier release lacks some of the figures.
  void add_node(const nlohmann::ordered_json& node);

  nlohmann::ordered_json finish() &&;

private:
  void add_tier(const nlohmann::ordered_json& tier);
  void add_usage(nlohmann::ordered_json row);

  nlohmann::ordered_json total_ = nlohmann::ordered_json::object();
  std::set<std::string> shared_tiers_;
  /// By model and tenant, and by whether the row stands for the others.
  std::map<std::tuple<bool, std::string, std::string>, nlohmann::ordered_json> usage_;
};

} // namespace towpath
