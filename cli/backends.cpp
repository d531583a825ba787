#include <towpath/cli/commands.hpp>

#include <towpath/cli/output.hpp>
#include <towpath/client/backends.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/node/config/plugins.hpp>

#include <nlohmann/json.hpp>

namespace towpath::cli {

status list_backends(const backends_options& options) {
  for (const auto& path : options.plugins)
    TOWPATH_CHECK(load_plugin(path));
  auto document = nlohmann::ordered_json::array();
  table rows{{"kind", "name", "priority", "available", "reason"}};
  const auto kernel = backends().select({"experts", "forward"});
  for (const auto& each : backends().list()) {
    document.push_back({{"kind", each.kind},
                        {"name", each.name},
                        {"available", each.available},
                        {"reason", each.reason},
                        {"priority", each.priority},
                        {"capabilities", each.capabilities},
                        {"operations", each.operations}});
    auto words = each.reason;
    if (each.kind == "experts") {
      const bool serves = kernel && (*kernel)->name == each.name;
      if (each.available)
        words = serves ? "serves" : "has a lower priority, so it runs only when named";
      document.back().update({{"serves", serves}, {"note", words}});
    }
    rows.push_back({each.kind, each.name, std::to_string(each.priority),
                    each.available ? "yes" : "no", words});
  }
  return print(options.json ? document.dump(2) + '\n' : format_table(rows));
}

} // namespace towpath::cli
