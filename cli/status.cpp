#include <towpath/cli/commands.hpp>

#include <towpath/cli/output.hpp>
#include <towpath/client/node_admin.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>

#include <nlohmann/json.hpp>

#include <thread>

#include <unistd.h>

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

std::string summarise_members(const json& node) {
  table members{{"member", "state", "version", "memory", "blocks", "clients", "leases", "experts"}};
  table problems;
  for (const auto& each : node.at("members")) {
    members.push_back({text(each, "address"), text(each, "state")});
    if (!each.contains("tiers"))
      continue;
    const auto& memory = each["tiers"].at(0);
    members.back().insert(members.back().end(),
                          {text(each, "version"),
                           size(memory, "used_bytes") + " of " + size(memory, "capacity_bytes"),
                           count(memory, "blocks"), count(each, "clients"), count(each, "leases"),
                           each.contains("experts") ? count(each["experts"], "count") : "-"});
    for (const auto& tier : each["tiers"])
      if (!tier.value("problem", "").empty())
        problems.push_back({"problem", text(each, "address"), text(tier, "problem")});
    for (const auto& noted : each.value("warnings", json::array()))
      problems.push_back(
          {"warning", text(each, "address"),
           fmt::format("{} (count {})", text(noted, "message"), count(noted, "count"))});
    if (each.contains("experts") && !each["experts"].value("standby", "").empty())
      problems.push_back({"standby", text(each, "address"), text(each["experts"], "standby")});
  }
  for (const auto& each : node.at("absent"))
    problems.push_back({"absent", text(each, "address"), text(each, "problem")});
  auto summary = format_table(members) + format_table(problems) + '\n';
  if (members.size() == 2)
    return summary;
  const auto& cluster = node.at("cluster");
  table tiers{{"all members' tier", "capacity", "used", "blocks", "hits"}};
  for (const auto& tier : cluster.at("tiers"))
    tiers.push_back(
        {text(tier, "name"), size(tier, "capacity_bytes"), size(tier, "used_bytes"),
         count(tier, "blocks"),
         percent(tier.at("hit_blocks"), cluster.at("counters").at("requested_blocks"))});
  return summary + format_table(tiers) + "\nthis node:\n";
}

std::string summarise(const json& node) {
  const auto& counters = node.at("counters");
  table facts;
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
  }

  table spaces{{"model", "revision", "tenant", "tier", "size", "blocks"}};
  for (const auto& space : node.at("namespaces"))
    spaces.push_back({text(space, "model"), text(space, "revision"), text(space, "tenant"),
                      text(space, "tier"), size(space, "bytes"), count(space, "blocks")});
  return summarise_members(node) + format_table(facts) + '\n' + format_table(tiers) +
         (spaces.size() > 1 ? '\n' + format_table(spaces) : "");
}

} // namespace

status show_status(const show_options& options) {
  const bool on_screen = ::isatty(STDOUT_FILENO) != 0 && !options.json;
  for (bool first = true;; first = false) {
    const auto body = node_status(options.node, options.credentials);
    if (first)
      TOWPATH_CHECK(body);
    if (!options.watch)
      return print(options.json ? json::parse(*body).dump(2) + '\n'
                                : summarise(json::parse(*body)));
    // A watch outlasts the node's restart.
    const auto problem = printable(body.error().message);
    const auto shown = options.json ? (body ? *body : json{{"error", problem}}.dump())
                       : body       ? summarise(json::parse(*body))
                                    : "error: " + problem;
    TOWPATH_CHECK(print((on_screen ? "\033[H\033[J" : "") + shown + '\n'));
    std::this_thread::sleep_for(std::chrono::seconds{1});
  }
}

} // namespace towpath::cli
