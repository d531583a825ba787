#include <towpath/cli/commands.hpp>

#include <towpath/cli/bench/suites.hpp>
#include <towpath/cli/output.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <nlohmann/json.hpp>

namespace towpath::cli {
namespace {

using measurement = result<bench_rows> (*)(const bench_options&);

result<bench_rows> run_suite(const bench_options& options) {
  const auto& name = options.suite;
  const std::map<std::string, std::vector<measurement>> suites{
      {"cluster", {measure_cluster_stalls}},
      {"disk", {measure_disk, measure_s3, measure_layout_change}},
      {"experts", {measure_experts}},
      {"gpu", {measure_gpu}},
      {"kv", {measure_kv_speed, measure_remote_load, measure_kv_scale}},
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
    TOWPATH_TRY(measured, measure(options));
    rows.insert(rows.end(), measured.begin(), measured.end());
  }
  return rows;
}

} // namespace

status bench(const bench_options& options) {
  TOWPATH_TRY(rows, run_suite(options));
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
  return print(options.json ? document.dump(2) + '\n' : format_table(lines));
}

} // namespace towpath::cli
