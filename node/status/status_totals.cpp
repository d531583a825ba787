#include <towpath/node/status/status_totals.hpp>

namespace towpath {
namespace {

using json = nlohmann::ordered_json;

// The members' rows of other models and tenants go into one.
constexpr std::size_t max_usage_rows = 1024;

/// Adds all numbers in `part` to those at the same place. Lists are aligned at their ends, where a
/// history has the present.
void add(json& total, const json& part) {
  if (total.is_null()) {
    total = part;
  } else if (part.is_object()) {
    for (const auto& [key, value] : part.items())
      add(total[key], value);
  } else if (part.is_array()) {
    if (part.size() > total.size())
      total.insert(total.begin(), part.size() - total.size(), json{});
    for (std::size_t at = 1; at <= part.size(); ++at)
      add(total[total.size() - at], part[part.size() - at]);
  } else if (part.is_number_float()) {
    total = total.get<double>() + part.get<double>();
  } else if (part.is_number()) {
    total = total.get<std::uint64_t>() + part.get<std::uint64_t>();
  }
}

/// The row that has the same values as `like` under these keys. It is null if it is new.
json& row_like(json& rows, const json& like, std::initializer_list<const char*> keys) {
  for (auto& row : rows)
    if (std::ranges::all_of(keys, [&](const char* key) { return row.at(key) == like.at(key); }))
      return row;
  return rows.emplace_back();
}

/// Each member's hit rates are those of its own clients, so they count by its lookups.
void add_sizing(json& total, const json& node) {
  const auto asked = node.at("lookups").at("asked_blocks").get<double>();
  for (const auto& point : node.at("sizing")) {
    auto& sum = row_like(total["sizing"], point, {"factor"});
    sum["factor"] = point.at("factor");
    add(sum["capacity_bytes"], point.at("capacity_bytes"));
    add(sum["hit_rate"], point.at("hit_rate").get<double>() * asked);
  }
}

} // namespace

void status_totals::add_node(const json& node) {
  for (const auto* key :
       {"clients", "leases", "counters", "lookups", "misses", "placement", "history"})
    if (node.contains(key))
      add(total_[key], node[key]);
  for (const auto& tier : node.at("tiers"))
    add_tier(tier);
  for (const auto& each : node.value("traffic", json::array()))
    add(row_like(total_["traffic"], each, {"transport", "operation"}), each);
  if (!node.contains("lookups"))
    return;
  total_["history"]["step_seconds"] = node.at("history").at("step_seconds");
  add_sizing(total_, node);
  for (const auto& row : node.at("usage"))
    add_usage(row);
}

/// A tier that several members share counts once.
void status_totals::add_tier(const json& tier) {
  auto& sum = row_like(total_["tiers"], tier, {"name"});
  sum["name"] = tier.at("name");
  if (!tier.contains("shared_id") ||
      shared_tiers_.insert(tier["shared_id"].get<std::string>()).second)
    for (const auto* key : {"capacity_bytes", "used_bytes", "blocks"})
      add(sum[key], tier.at(key));
  add(sum["hit_blocks"], tier.at("hit_blocks"));
}

void status_totals::add_usage(json row) {
  decltype(usage_)::key_type name{row.contains("others"), row.at("model").get<std::string>(),
                                  row.at("tenant").get<std::string>()};
  if (usage_.size() >= max_usage_rows && !usage_.contains(name)) {
    name = {true, "", ""};
    row.update({{"model", ""}, {"tenant", ""}, {"others", true}});
  }
  add(usage_[name], row);
}

json status_totals::finish() && {
  const auto asked = std::max(total_.at("lookups").at("asked_blocks").get<double>(), 1.0);
  for (auto& point : total_["sizing"])
    point["hit_rate"] = point["hit_rate"].get<double>() / asked;
  auto& usage = total_["usage"] = json::array();
  for (auto& [name, row] : usage_)
    usage.push_back(std::move(row));
  return std::move(total_);
}

} // namespace towpath
