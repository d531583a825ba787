#include <towpath/cli/commands.hpp>

#include <towpath/cli/bench/suites.hpp>
#include <towpath/cli/output.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <nlohmann/json.hpp>

namespace towpath::cli {
namespace {

using measurement = result<bench_rows> (*)();

result<bench_rows> run_suite(const std::string& name) {
  const std::map<std::string, std::vector<measurement>> suites{
      {"kv", {measure_kv_speed, measure_kv_scale}},
      {"relay", {measure_relay}},
  };
  const auto suite = suites.find(name);
  if (suite == suites.end()) {
    std::vector<std::string> known;
    known.reserve(suites.size());
    for (const auto& each : suites)
      known.push_back(each.first);
    return fail(errc::invalid_argument, "no benchmark is named {}; known: {}", quote(name),
                join(known));
  }
  bench_rows rows;
  for (const auto measure : suite->second) {
    TOWPATH_TRY(measured, measure());
    rows.insert(rows.end(), measured.begin(), measured.end());
  }
  return rows;
}

} // namespace

status bench(const std::string& suite, bool json) {
  TOWPATH_TRY(rows, run_suite(suite));
  auto document = nlohmann::ordered_json::array();
  table lines{{"name", "value", "baseline", "", "ratio"}};
  for (const auto& row : rows) {
    document.push_back({{"name", row.name},
                        {"value", row.value},
                        {"unit", row.unit},
                        {"baseline", row.baseline},
                        {"baseline_value", row.baseline_value},
                        {"ratio", row.ratio}});
    lines.push_back({row.name, fmt::format("{:.2f} {}", row.value, row.unit),
                     fmt::format("{:.2f} {}", row.baseline_value, row.unit), row.baseline,
                     fmt::format("{:.3g}", row.ratio)});
  }
  return print(json ? document.dump(2) + '\n' : format_table(lines));
}

} // namespace towpath::cli
