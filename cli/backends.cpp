#include <towpath/cli/commands.hpp>

#include <towpath/cli/output.hpp>
#include <towpath/client/backends.hpp>

#include <nlohmann/json.hpp>

namespace towpath::cli {

status list_backends(bool json) {
  auto document = nlohmann::ordered_json::array();
  table rows{{"kind", "name", "priority", "available", "reason"}};
  for (const auto& each : backends().list()) {
    document.push_back({{"kind", each.kind},
                        {"name", each.name},
                        {"available", each.available},
                        {"reason", each.reason},
                        {"priority", each.priority},
                        {"capabilities", each.capabilities},
                        {"operations", each.operations}});
    rows.push_back({each.kind, each.name, std::to_string(each.priority),
                    each.available ? "yes" : "no", each.reason});
  }
  return print(json ? document.dump(2) + '\n' : format_table(rows));
}

} // namespace towpath::cli
