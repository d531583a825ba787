#include <towpath/cli/commands.hpp>

#include <towpath/cli/output.hpp>
#include <towpath/client/node_admin.hpp>
#include <towpath/core/fail.hpp>

#include <nlohmann/json.hpp>

namespace towpath::cli {

status purge(const purge_options& options) {
  TOWPATH_TRY(counts, purge_node(options.node, {options.model, options.salt}, options.credentials));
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
