#include <towpath/node/status/metrics.hpp>

#include <towpath/core/histogram.hpp>

#include <fmt/core.h>
#include <nlohmann/json.hpp>
#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

namespace towpath::http {
namespace {

using json = nlohmann::json;
using prometheus::Labels;

/// A field of the status as a metric. Its name says its type.
struct metric {
  const char* field;
  const char* name;
  const char* help;
};

using metric_list = std::initializer_list<metric>;

class exposition {
public:
  /// Skips the fields that `source` lacks.
  void add(const json& source, const Labels& labels, metric_list metrics) {
    for (const auto& each : metrics)
      if (source.contains(each.field))
        add(source[each.field], labels, "towpath_" + std::string{each.name}, each.help);
  }

  std::string text() const { return prometheus::TextSerializer{}.Serialize(registry_.Collect()); }

private:
  void add(const json& value, const Labels& labels, const std::string& name, const char* help) {
    const auto family = [&](auto builder) -> auto& {
      return builder.Name(name).Help(help).Register(registry_);
    };
    if (value.is_object())
      family(prometheus::BuildHistogram())
          .Add(labels, std::vector(histogram::bounds.begin(), histogram::bounds.end()))
          .ObserveMultiple(value["counts"].get<std::vector<double>>(),
                           value["seconds"].get<double>());
    else if (name.ends_with("_total"))
      family(prometheus::BuildCounter()).Add(labels).Increment(value.get<double>());
    else
      family(prometheus::BuildGauge()).Add(labels).Increment(value.get<double>());
  }

  prometheus::Registry registry_;
};

Labels labels_of(const json& source, std::initializer_list<const char*> keys) {
  Labels labels;
  for (const auto* key : keys)
    labels[key] = source[key].get<std::string>();
  return labels;
}

void add_tiers(const json& node, exposition& out) {
  for (auto tier : node["tiers"]) {
    tier["up"] = tier.value("problem", "").empty() ? 1 : 0;
    if (!tier.contains("evicted_blocks"))
      tier["evicted_blocks"] = node["counters"]["evicted_blocks"];
    out.add(
        tier, {{"tier", tier["name"].get<std::string>()}},
        {{"up", "kv_tier_up", "Whether the tier works and has room"},
         {"capacity_bytes", "kv_tier_capacity_bytes", "What the tier can hold"},
         {"used_bytes", "kv_tier_used_bytes", "What its blocks take"},
         {"blocks", "kv_tier_blocks", "Its whole blocks"},
         {"unwritten_blocks", "kv_tier_unwritten_blocks", "Blocks that wait to be written to it"},
         {"incomplete_blocks", "kv_tier_incomplete_blocks", "Blocks that lack a rank's part"},
         {"hit_blocks", "kv_hit_blocks_total", "Blocks that loads got from it"},
         {"evicted_blocks", "kv_evicted_blocks_total", "Blocks that it has evicted"},
         {"skipped_writes", "kv_skipped_writes_total", "Blocks that never reached it"},
         {"failures", "kv_tier_failures_total", "Its orders that failed or hung"},
         {"age_at_eviction", "kv_eviction_age_seconds", "From a block's write to its eviction"}});
  }
  for (const auto& space : node["namespaces"])
    out.add(space, labels_of(space, {"model", "revision", "tenant", "tier"}),
            {{"bytes", "kv_namespace_bytes", "What a namespace takes, for a tier's 100 largest"},
             {"blocks", "kv_namespace_blocks", "The blocks of those namespaces"}});
}

void add_figures(const json& node, exposition& out) {
  for (const auto& row : node["usage"]) {
    auto labels = labels_of(row, {"model", "tenant"});
    if (row.contains("others"))
      labels["model"] = "(others)";
    out.add(row["lookups"], labels,
            {{"asked_blocks", "kv_lookup_blocks_total",
              "Blocks that its clients asked for; a lookup and its load count once"}});
    for (const auto& [reason, blocks] : row["misses"].items()) {
      labels["reason"] = reason;
      out.add({{"missed", blocks}}, labels,
              {{"missed", "kv_missed_blocks_total", "Those of them that they did not get"}});
    }
  }
  for (const auto& point : node["sizing"])
    out.add(
        point, {{"factor", fmt::format("{}", point["factor"].get<double>())}},
        {{"hit_rate", "kv_sizing_hit_ratio",
          "Its clients' hit rate since its start, had every member this multiple of its capacity"},
         {"capacity_bytes", "kv_sizing_capacity_bytes", "That multiple of its own capacity"}});
  for (const auto& each : node["quotas"])
    out.add(each, labels_of(each, {"tier", "tenant"}),
            {{"used_bytes", "kv_tenant_used_bytes",
              "What a tenant takes, for a tier's 100 fullest quotas"},
             {"quota_bytes", "kv_tenant_quota_bytes", "The quotas of those tenants"}});
  const auto& moved = node["placement"];
  for (const auto& [field, reason] : {std::pair{"copied_blocks", "hot"},
                                      {"passed_blocks", "full"},
                                      {"handed_over_blocks", "drain"}})
    out.add(moved, {{"reason", reason}},
            {{field, "kv_placed_blocks_total", "Blocks that members have taken from it"}});
  out.add(moved, {},
          {{"received_blocks", "kv_received_blocks_total", "Blocks that it has taken from members"},
           {"received_bytes", "kv_received_bytes_total", "The size of those blocks"},
           {"dropped_copies", "kv_dropped_copies_total", "Its copies of prefixes that have cooled"},
           {"failures", "kv_placement_failures_total", "Its offers that a member could not take"}});
}

void add_experts(const json& experts, exposition& out) {
  auto labels = labels_of(experts, {"model"});
  out.add(experts, labels,
          {{"count", "experts_loaded", "The experts that the node has"},
           {"weight_bytes", "experts_weight_bytes", "What they take"},
           {"queued_calls", "experts_queued_calls", "Calls that wait"},
           {"calls", "experts_calls_total", "Calls that were computed"},
           {"batches", "experts_batches_total", "The batches that those made"},
           {"refused_calls", "experts_refused_calls_total", "Calls that were refused"},
           {"expired_calls", "experts_expired_calls_total", "Calls dropped past their deadline"}});
  for (const auto& each : experts["load"]) {
    labels["layer"] = each[0].dump();
    labels["expert"] = each[1].dump();
    out.add(
        {{"rows", each[2]}}, labels,
        {{"rows", "expert_rows_total", "Rows that an expert has computed since it was loaded"}});
  }
}

} // namespace

std::string metrics_of(const std::string& node_status) {
  auto node = json::parse(node_status);
  const auto self = node["members"][0];
  const auto counters = node["counters"];
  node.update(counters);
  node["ready"] = self["state"] == "ready" ? 1 : 0;
  node["quarantined_bytes"] = 0.0;
  for (const auto& each : node["quarantined"])
    node["quarantined_bytes"] =
        node["quarantined_bytes"].get<double>() + each["bytes"].get<double>();
  exposition out;
  out.add({{"info", 1}}, labels_of(self, {"version", "incarnation"}),
          {{"info", "node_info", "Which run of which release this is"}});
  out.add(
      node, {},
      {{"ready", "ready", "Whether the node is ready"},
       {"member_count", "cluster_members", "The members that it hears from, and itself"},
       {"clients", "kv_clients", "Connected KV clients"},
       {"leases", "kv_leases", "Leases held for clients"},
       {"quarantined_bytes", "kv_quarantined_bytes", "What hung clients can still write to"},
       {"directory_entries", "kv_directory_entries", "Entries in its shard of the directory"},
       {"requested_blocks", "kv_requested_blocks_total",
        "Blocks that its clients' loads asked for"},
       {"stored_blocks", "kv_stored_blocks_total", "Blocks, or ranks' parts, that were stored"},
       {"expired_leases", "kv_expired_leases_total", "Leases of clients that hung"},
       {"read_timeouts", "kv_read_timeouts_total", "Loads that gave up on a slow tier"},
       {"quota_evictions", "kv_quota_evictions_total", "Blocks evicted for their tenant's quota"},
       {"checksum_failures", "checksum_failures_total", "Damaged blocks, in any tier"},
       {"waiting_stores", "credit_waiters", "Stores that wait for room or for their write limit"},
       {"credit_waits", "credit_wait_seconds", "How long such stores waited"}});
  add_tiers(node, out);
  add_figures(node, out);
  for (const auto& each : node["warnings"])
    out.add(
        each, labels_of(each, {"kind"}),
        {{"count", "warnings_total", "Fallbacks, and set-ups that cannot work; see the status"}});
  for (const auto& each : node["groups"])
    out.add({{"missing", each["world_size"].get<double>() - each["workers"].get<double>()}},
            {{"group", each["name"].get<std::string>()}},
            {{"missing", "kv_group_missing_workers", "The ranks that a group still waits for"}});
  for (const auto& each : node["traffic"])
    out.add(each, labels_of(each, {"transport", "operation"}),
            {{"bytes", "transport_bytes_total", "What a transport has carried"},
             {"latency", "transport_latency_seconds",
              "From a lease's grant to its end, or from an expert call's arrival to its reply"}});
  if (node.contains("experts"))
    add_experts(node["experts"], out);
  return out.text();
}

} // namespace towpath::http
