#include <towpath/cli/commands.hpp>

#include <towpath/cli/output.hpp>
#include <towpath/client/node_admin.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>

#include <nlohmann/json.hpp>

#include <numeric>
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

std::string hit_rate(const json& counts) {
  const auto& lookups = counts.at("lookups");
  return fmt::format("{} ({} of {} blocks)",
                     percent(lookups.at("found_blocks"), lookups.at("asked_blocks")),
                     count(lookups, "found_blocks"), count(lookups, "asked_blocks"));
}

std::string tenant_of(const json& row) {
  const auto digest = row.value("tenant_digest", "");
  return text(row, "tenant") + (digest.empty() ? "" : " (" + digest + ")");
}

/// Over the last minute, or as much of it as has passed.
std::string describe_traffic(const json& history) {
  const auto per_second = [&history](const char* key) {
    const auto& steps = history.at(key);
    const auto last = std::min<std::ptrdiff_t>(std::ssize(steps), 6);
    const auto sum = std::accumulate(
        steps.end() - last, steps.end(), std::uint64_t{0},
        [](auto so_far, const json& each) { return so_far + each.get<std::uint64_t>(); });
    return sum / (last * history.at("step_seconds").get<std::uint64_t>());
  };
  return fmt::format(
      "{}/s loaded, {}/s stored, {} blocks/s evicted", format_size(per_second("loaded_bytes")),
      format_size(per_second("stored_bytes")), with_commas(per_second("evicted_blocks")));
}

/// The mean time from a lease's grant to its end.
std::string describe_latency(const json& traffic, const char* operation) {
  double seconds = 0;
  std::uint64_t calls = 0;
  for (const auto& each : traffic)
    if (each.at("operation") == operation) {
      seconds += each.at("latency").at("seconds").get<double>();
      for (const auto& bucket : each["latency"].at("counts"))
        calls += bucket.get<std::uint64_t>();
    }
  return calls == 0 ? "-" : fmt::format("{:.2f} ms", 1000 * seconds / static_cast<double>(calls));
}

/// For the whole cluster. A node of the first release has none of these.
std::string summarise_hits(const json& cluster) {
  constexpr std::size_t max_usage_rows = 20;
  if (!cluster.contains("lookups"))
    return {};
  const auto& moved = cluster.at("placement");
  const table facts{
      {"hit rate", hit_rate(cluster)},
      {"last minute", describe_traffic(cluster.at("history"))},
      {"mean latency",
       fmt::format("{} a load, {} a store", describe_latency(cluster.at("traffic"), "load"),
                   describe_latency(cluster.at("traffic"), "store"))},
      {"placement",
       fmt::format("{} blocks copied, {} passed on, {} received", count(moved, "copied_blocks"),
                   count(moved, "passed_blocks"), count(moved, "received_blocks"))}};
  const std::uint64_t asked = cluster["lookups"].at("asked_blocks");
  if (asked == 0)
    return format_table(facts) + '\n';
  table misses{{"missed because", "blocks", "of those asked"}};
  for (const auto& [reason, blocks] : cluster.at("misses").items())
    if (blocks != 0)
      misses.push_back({reason, with_commas(blocks), percent(blocks, asked)});
  table sizing{{"with", "capacity", "hit rate"}};
  for (const auto& point : cluster.at("sizing"))
    sizing.push_back({fmt::format("{}x", point.at("factor").get<double>()),
                      size(point, "capacity_bytes"),
                      fmt::format("{:.1f}%", 100 * point.at("hit_rate").get<double>())});
  auto rows = cluster.at("usage").get<std::vector<json>>();
  std::ranges::stable_sort(rows, std::greater{}, [](const json& row) {
    return row.at("lookups").at("asked_blocks").get<std::uint64_t>();
  });
  rows.resize(std::min(rows.size(), max_usage_rows));
  table usage{{"model", "tenant", "hit rate"}};
  for (const auto& row : rows)
    usage.push_back(
        {row.contains("others") ? "(others)" : text(row, "model"), tenant_of(row), hit_rate(row)});
  return format_table(facts) + '\n' + (misses.size() > 1 ? format_table(misses) + '\n' : "") +
         format_table(sizing) + '\n' + format_table(usage) + '\n';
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
  auto summary =
      format_table(members) + format_table(problems) + '\n' + summarise_hits(node.at("cluster"));
  if (members.size() == 2)
    return summary;
  const auto& cluster = node.at("cluster");
  table tiers{{"all members' tier", "capacity", "used", "blocks", "loaded from it"}};
  for (const auto& tier : cluster.at("tiers"))
    tiers.push_back({text(tier, "name"), size(tier, "capacity_bytes"), size(tier, "used_bytes"),
                     count(tier, "blocks"), count(tier, "hit_blocks")});
  return summary + format_table(tiers) + "\nthis node:\n";
}

std::string summarise(const json& node) {
  const auto& counters = node.at("counters");
  table facts;
  facts.insert(facts.end(), {{"policy", text(node, "policy")},
                             {"clients", count(node, "clients")},
                             {"leases", fmt::format("{} held, {} expired", count(node, "leases"),
                                                    count(counters, "expired_leases"))},
                             {"waiting stores", count(node, "waiting_stores")},
                             {"blocks", fmt::format("{} loaded, {} stored, {} evicted, {} damaged",
                                                    count(counters, "hit_blocks"),
                                                    count(counters, "stored_blocks"),
                                                    count(counters, "evicted_blocks"),
                                                    count(counters, "checksum_failures"))}});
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
    spaces.push_back({text(space, "model"), text(space, "revision"), tenant_of(space),
                      text(space, "tier"), size(space, "bytes"), count(space, "blocks")});
  table quotas{{"tenant", "tier", "used", "quota"}};
  for (const auto& each : node.value("quotas", json::array()))
    quotas.push_back(
        {tenant_of(each), text(each, "tier"), size(each, "used_bytes"), size(each, "quota_bytes")});
  return summarise_members(node) + format_table(facts) + '\n' + format_table(tiers) +
         (spaces.size() > 1 ? '\n' + format_table(spaces) : "") +
         (quotas.size() > 1 ? '\n' + format_table(quotas) : "");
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
