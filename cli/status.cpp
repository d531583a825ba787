#include <towpath/cli/commands.hpp>

#include <towpath/cli/output.hpp>
#include <towpath/client/node_admin.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>

#include <nlohmann/json.hpp>

namespace towpath::cli {
namespace {

using json = nlohmann::ordered_json;

std::string count(const json& object, const char* key) {
  return with_commas(object.at(key).get<std::uint64_t>());
}

std::string size(const json& object, const char* key) {
  return format_size(object.at(key).get<std::uint64_t>());
}

std::string text(const json& object, const char* key) {
  const auto value = object.at(key).get<std::string>();
  return value.empty() ? "-" : value;
}

std::string summarise(const json& node) {
  const auto& counters = node.at("counters");
  table facts;
  for (const auto& member : node.at("members"))
    facts.push_back(
        {"member", fmt::format("{}, version {}, incarnation {}", text(member, "address"),
                               text(member, "version"), text(member, "incarnation"))});
  facts.insert(
      facts.end(),
      {{"policy", text(node, "policy")},
       {"clients", count(node, "clients")},
       {"leases", fmt::format("{} held, {} expired", count(node, "leases"),
                              count(counters, "expired_leases"))},
       {"waiting stores", count(node, "waiting_stores")},
       {"hits", fmt::format("{} of {} blocks ({})", count(counters, "hit_blocks"),
                            count(counters, "requested_blocks"),
                            percent(counters.at("hit_blocks"), counters.at("requested_blocks")))},
       {"blocks",
        fmt::format("{} stored, {} evicted, {} damaged", count(counters, "stored_blocks"),
                    count(counters, "evicted_blocks"), count(counters, "checksum_failures"))}});
  for (const auto& each : node.at("quarantined"))
    facts.push_back({"quarantined", fmt::format("{} for hung client {}", size(each, "bytes"),
                                                count(each, "client"))});

  if (const auto experts = node.find("experts"); experts != node.end())
    facts.insert(facts.end(),
                 {{"experts", fmt::format("{} of {}, {}, as {}", count(*experts, "count"),
                                          text(*experts, "model"), size(*experts, "weight_bytes"),
                                          text(*experts, "numerics"))},
                  {"expert calls",
                   fmt::format("{} in {} batches, {} waiting, {} refused, {} expired",
                               count(*experts, "calls"), count(*experts, "batches"),
                               count(*experts, "queued_calls"), count(*experts, "refused_calls"),
                               count(*experts, "expired_calls"))}});
  for (const auto& group : node.at("groups"))
    facts.push_back({"group", fmt::format("{}: {} of {} workers{}", text(group, "name"),
                                          count(group, "workers"), count(group, "world_size"),
                                          group.at("ready") ? ", ready" : "")});

  table tiers{{"tier", "capacity", "used", "blocks"}};
  if (node.at("tiers").size() > 1)
    tiers[0].insert(tiers[0].end(), {"unwritten", "read", "skipped", "damaged"});
  for (const auto& tier : node.at("tiers")) {
    tiers.push_back({text(tier, "name"), size(tier, "capacity_bytes"), size(tier, "used_bytes"),
                     count(tier, "blocks")});
    if (!tier.contains("problem"))
      continue;
    for (const auto* key :
         {"unwritten_blocks", "read_blocks", "skipped_writes", "checksum_failures"})
      tiers.back().push_back(count(tier, key));
    if (tier.at("problem") != "")
      facts.push_back({"problem", text(tier, "problem")});
  }

  table spaces{{"model", "revision", "tenant", "tier", "size", "blocks"}};
  for (const auto& space : node.at("namespaces"))
    spaces.push_back({text(space, "model"), text(space, "revision"), text(space, "tenant"),
                      text(space, "tier"), size(space, "bytes"), count(space, "blocks")});
  return format_table(facts) + '\n' + format_table(tiers) +
         (spaces.size() > 1 ? '\n' + format_table(spaces) : "");
}

} // namespace

status show_status(const status_options& options) {
  TOWPATH_TRY(body, node_status(options.node, options.credentials));
  const auto node = json::parse(body);
  return print(options.json ? node.dump(2) + '\n' : summarise(node));
}

} // namespace towpath::cli
