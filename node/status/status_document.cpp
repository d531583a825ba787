#include <towpath/node/status/status_document.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/experts/numerics.hpp>
#include <towpath/node/status/status_totals.hpp>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include <unistd.h>

namespace towpath {
namespace {

using json = nlohmann::ordered_json;

std::string name_of(incarnation id) {
  return fmt::format("{:016x}", static_cast<std::uint64_t>(id));
}

json describe(const histogram& times) {
  return {{"counts", times.counts}, {"seconds", times.sum}};
}

json describe(const tier_stats& tier) {
  json row{{"name", tier.name},
           {"capacity_bytes", tier.capacity_bytes},
           {"used_bytes", tier.used_bytes},
           {"blocks", tier.blocks},
           {"hit_blocks", tier.hit_blocks},
           {"age_at_eviction", describe(tier.age_at_eviction)}};
  if (const auto& counters = tier.counters)
    row.update({{"unwritten_blocks", tier.unwritten_blocks},
                {"written_blocks", counters->written_blocks},
                {"read_blocks", counters->read_blocks},
                {"evicted_blocks", counters->evicted_blocks},
                {"skipped_writes", counters->skipped_writes},
                {"checksum_failures", counters->checksum_failures},
                {"failures", counters->failures},
                {"problem", tier.problem}});
  else
    row["incomplete_blocks"] = tier.unwritten_blocks;
  // The name may be a bucket's, which is not for an open port.
  if (!tier.shared_as.empty())
    row["shared_id"] =
        fmt::format("{:016x}", checksum_of(std::as_bytes(std::span{tier.shared_as})));
  return row;
}

json describe(const lookup_counts& counts) {
  json row{{"lookups", {{"asked_blocks", counts.asked}, {"found_blocks", counts.found()}}}};
  for (std::size_t at = 0; at < miss_reason_names.size(); ++at)
    row["misses"][std::string{miss_reason_names[at]}] = counts.missed[at];
  return row;
}

json describe(const placement_counters& moved) {
  return {{"copied_blocks", moved.copied_blocks},
          {"passed_blocks", moved.passed_blocks},
          {"handed_over_blocks", moved.handed_over_blocks},
          {"received_blocks", moved.received_blocks},
          {"received_bytes", moved.received_bytes},
          {"dropped_copies", moved.dropped_copies},
          {"failures", moved.failures}};
}

json describe(std::span<const activity> history) {
  json columns{{"step_seconds", activity::step.count()}};
  for (const auto& step : history) {
    columns["asked_blocks"].push_back(step.asked_blocks);
    columns["found_blocks"].push_back(step.asked_blocks -
                                      std::min(step.asked_blocks, step.missed_blocks));
    columns["evicted_blocks"].push_back(step.evicted_blocks);
    columns["loaded_bytes"].push_back(step.loaded_bytes);
    columns["stored_bytes"].push_back(step.stored_bytes);
  }
  return columns;
}

json figures_of(const cache_stats& cache) {
  auto all = describe(cache.lookups);
  for (const auto* key : {"sizing", "usage", "quotas"})
    all[key] = json::array();
  for (const auto& [factor, bytes, rate] : cache.sizing)
    all["sizing"].push_back({{"factor", factor}, {"capacity_bytes", bytes}, {"hit_rate", rate}});
  for (const auto& each : cache.usage) {
    json row{{"model", each.model}, {"tenant", each.tenant}};
    if (each.is_others)
      row["others"] = true;
    row.update(describe(each.counts));
    all["usage"].push_back(std::move(row));
  }
  for (const auto& [tier, tenant, used, quota] : cache.quotas)
    all["quotas"].push_back(
        {{"tier", tier}, {"tenant", tenant}, {"used_bytes", used}, {"quota_bytes", quota}});
  all["placement"] = describe(cache.placement);
  all["history"] = describe(cache.history);
  return all;
}

json describe(const expert_stats& experts) {
  auto load = json::array();
  for (const auto& each : experts.held)
    load.push_back({each.layer, each.index, each.rows});
  return {{"model", experts.model},
          {"numerics", experts.numerics},
          {"count", experts.experts},
          {"weight_bytes", experts.weight_bytes},
          {"clients", experts.clients},
          {"queued_calls", experts.queued_calls},
          {"queued_bytes", experts.queued_bytes},
          {"calls", experts.counters.calls},
          {"rows", experts.counters.rows},
          {"batches", experts.counters.batches},
          {"refused_calls", experts.counters.refused_calls},
          {"expired_calls", experts.counters.expired_calls},
          {"load", std::move(load)}};
}

/// A node's own entry among the members, with the main figures of its document.
json summarise(const json& node) {
  auto entry = node.at("members").at(0);
  for (const auto* key : {"clients", "leases", "tiers", "counters", "experts", "warnings",
                          "lookups", "misses", "sizing", "placement", "quotas"})
    if (node.contains(key))
      entry[key] = node[key];
  for (auto& tier : entry.at("tiers"))
    tier.erase("age_at_eviction");
  return entry;
}

/// Adds the member's figures to `total`.
json describe(const member& who, const result<control::reply>& reply, status_totals& total) {
  const auto answer = control::reply_to<control::get_status>(reply);
  std::string problem = answer.error().message;
  try {
    if (answer) {
      const auto theirs = json::parse(*answer);
      auto entry = summarise(theirs);
      total.add_node(theirs);
      return entry;
    }
  } catch (const json::exception&) {
    problem = "its status is malformed";
  }
  return {{"address", who.address},
          {"incarnation", name_of(who.id)},
          {"state", "silent"},
          {"problem", problem}};
}

bool share_an_expert(const json& left, const json& right) {
  std::set<std::pair<json, json>> held;
  for (const auto& each : left.at("load"))
    held.emplace(each.at(0), each.at(1));
  return std::ranges::any_of(right.at("load"), [&](const json& each) {
    return held.contains({each.at(0), each.at(1)});
  });
}

/// A router keeps to the bits of an expert's first replica. Nodes do not know which that was, so
/// they go by who has served more.
std::string why_standby(const json& experts, const json& members) try {
  const std::string numerics = experts.at("numerics");
  for (const auto& member : members) {
    const auto other = member.find("experts");
    if (other == member.end() || other->at("model") != experts.at("model"))
      continue;
    const std::string usual = other->at("numerics");
    if (detail::experts::compare_numerics(numerics, usual) != detail::experts::agreement::all &&
        other->at("rows") >= experts.at("rows") && share_an_expert(experts, *other))
      return fmt::format("it is a last resort for routers that use {}: {}",
                         member.at("address").get<std::string>(),
                         detail::experts::describe_difference(numerics, usual));
  }
  return {};
} catch (const json::exception&) {
  // One member's malformed status must not cost the others theirs.
  return {};
}

std::string text_of(const json& document) {
  return document.dump(-1, ' ', false, json::error_handler_t::replace);
}

} // namespace

std::string encode_node_status(const node_identity& node, std::string_view state,
                               const cache_stats& cache, const expert_stats* experts) {
  const auto& counters = cache.counters;
  const json self{{"address", node.address}, {"incarnation", name_of(node.id)},
                  {"state", state},          {"version", TOWPATH_VERSION},
                  {"pid", ::getpid()},       {"http", node.http_address}};
  json document{{"members", json::array({self})},
                {"member_count", cache.members},
                {"policy", cache.policy},
                {"clients", cache.clients},
                {"leases", cache.leases},
                {"waiting_stores", cache.waiting_stores},
                {"credit_waits", describe(cache.credit_waits)},
                {"directory_entries", cache.directory_entries},
                {"quarantined", json::array()},
                {"tiers", json::array()},
                {"namespaces", json::array()},
                {"groups", json::array()},
                {"warnings", json::array()},
                {"counters",
                 {{"requested_blocks", counters.requested_blocks},
                  {"hit_blocks", counters.hit_blocks},
                  {"stored_blocks", counters.stored_blocks},
                  {"evicted_blocks", counters.evicted_blocks},
                  {"checksum_failures", counters.checksum_failures},
                  {"expired_leases", counters.expired_leases},
                  {"read_timeouts", counters.read_timeouts},
                  {"quota_evictions", counters.quota_evictions}}}};
  document.update(figures_of(cache));
  auto traffic = cache.traffic;
  if (experts != nullptr) {
    document["experts"] = describe(*experts);
    traffic.insert(traffic.end(), experts->traffic.begin(), experts->traffic.end());
  }
  for (const auto& each : traffic)
    document["traffic"].push_back({{"transport", each.transport},
                                   {"operation", each.operation},
                                   {"bytes", each.bytes},
                                   {"latency", describe(each.latency)}});
  for (const auto& each : cache.quarantined)
    document["quarantined"].push_back({{"client", each.client}, {"bytes", each.bytes}});
  for (const auto& tier : cache.tiers)
    document["tiers"].push_back(describe(tier));
  for (const auto& each : noted_warnings())
    document["warnings"].push_back({{"kind", each.kind},
                                    {"subject", each.subject},
                                    {"message", each.message},
                                    {"count", each.count}});
  for (const auto& group : cache.groups)
    document["groups"].push_back({{"name", group.name},
                                  {"world_size", group.world_size},
                                  {"workers", group.workers},
                                  {"ready", group.ready}});
  for (const auto& space : cache.namespaces)
    document["namespaces"].push_back({{"model", space.model},
                                      {"revision", space.revision},
                                      {"tenant", space.tenant},
                                      {"tier", space.tier},
                                      {"blocks", space.blocks},
                                      {"bytes", space.bytes}});
  return text_of(document);
}

std::string encode_cluster_status(const std::string& own, const member_answers& others) {
  auto document = json::parse(own);
  auto members = json::array({summarise(document)});
  status_totals total;
  total.add_node(document);
  for (const auto& [who, answer] : others.answers)
    members.push_back(describe(who, answer, total));
  std::sort(members.begin() + 1, members.end(), [](const json& left, const json& right) {
    return left.at("address") < right.at("address");
  });
  for (auto& member : members)
    if (member.contains("experts"))
      member["experts"]["standby"] = why_standby(member["experts"], members);
  if (document.contains("experts"))
    document["experts"] = members[0]["experts"];
  document["cluster"] = std::move(total).finish();
  document["members"] = std::move(members);
  document["absent"] = json::array();
  for (const auto& [address, problem] : others.absent)
    document["absent"].push_back({{"address", address}, {"problem", problem}});
  return text_of(document);
}

} // namespace towpath
