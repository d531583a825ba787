#include <towpath/cli/commands.hpp>

#include <towpath/cli/output.hpp>
#include <towpath/client/node_admin.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>

#include <nlohmann/json.hpp>

namespace towpath::cli {
namespace {

/// What a purge that has succeeded may still have left behind, as the status has it.
std::vector<std::string> caveats_of(const purge_options& options) {
  const auto body = node_status(options.node, options.credentials);
  if (!body)
    return {"cannot tell whether every node was reached: " + body.error().message};
  const auto cluster = nlohmann::json::parse(*body);
  std::vector<std::string> caveats;
  for (const auto& each : cluster.at("absent"))
    caveats.push_back(fmt::format("{} is away, and applies the purge when it joins again",
                                  each.at("address").get<std::string>()));
  for (const auto& member : cluster.at("members"))
    for (const auto& each : member.value("warnings", nlohmann::json::array()))
      if (each.at("kind") == "purge_keeps_versions")
        caveats.push_back(fmt::format("{}: {}", member.at("address").get<std::string>(),
                                      each.at("message").get<std::string>()));
  return caveats;
}

} // namespace

status purge(const purge_options& options) {
  TOWPATH_TRY(counts, purge_node(options.node, {options.model, options.salt}, options.credentials));
  for (const auto& each : caveats_of(options))
    log(log_level::warning, "{}", each);
  auto tiers = nlohmann::ordered_json::array();
  table lines{{"tier", "blocks purged"}};
  for (const auto& [name, blocks] : counts) {
    tiers.push_back({{"name", name}, {"blocks", blocks}});
    lines.push_back({name, with_commas(blocks)});
  }
  return print(options.json ? nlohmann::ordered_json{{"tiers", tiers}}.dump(2) + '\n'
                            : format_table(lines));
}

} // namespace towpath::cli
