#include <towpath/cli/commands.hpp>

#include <towpath/cli/child_node.hpp>
#include <towpath/cli/output.hpp>
#include <towpath/cli/replay/replayer.hpp>
#include <towpath/client/node_admin.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/text.hpp>
#include <towpath/kv/footprint.hpp>

#include <nlohmann/json.hpp>

#include <list>

namespace towpath::cli {
namespace {

constexpr const char* default_capacity_tokens = "1000000";
constexpr std::uint64_t max_bytes_per_token = 16 * mib;
constexpr std::uint64_t max_capacity_tokens = std::uint64_t{1} << 38U;

result<std::uint64_t> parse_flag(const char* flag, const std::string& text, std::uint64_t least,
                                 std::uint64_t most) {
  auto number = parse_count(text, least, most);
  return number ? number : about(flag, number.error());
}

result<std::uint32_t> parse_bytes_per_token(const std::string& text) {
  const auto size = parse_size(text);
  // A bare number is held to the rules of a count, so that "1.5" is not rounded.
  const bool has_unit = text.find_first_not_of("0123456789.") != std::string::npos;
  TOWPATH_TRY(bytes,
              parse_flag("--bytes-per-token", size && has_unit ? std::to_string(*size) : text, 1,
                         max_bytes_per_token));
  return static_cast<std::uint32_t>(bytes);
}

result<node_config> own_node(const replay_options& options, const kv_model& model) {
  TOWPATH_TRY(tokens, parse_flag("--capacity-tokens",
                                 options.capacity_tokens.value_or(default_capacity_tokens),
                                 trace_block_tokens, max_capacity_tokens));
  node_config config{.memory = tokens / trace_block_tokens * kv::footprint(model.block_bytes()),
                     .policy = options.policy.value_or("")};
  TOWPATH_CHECK(config.validate());
  return config;
}

std::string as_json(const replay_totals& totals) {
  nlohmann::ordered_json document{{"requests", totals.requests},
                                  {"blocks", totals.blocks},
                                  {"hit_blocks", totals.hit_blocks},
                                  {"stored_bytes", totals.stored_bytes},
                                  {"loaded_bytes", totals.loaded_bytes},
                                  {"mismatches", totals.mismatches},
                                  {"max_round_trips", totals.max_round_trips},
                                  {"seconds", totals.seconds}};
  for (const auto& point : totals.sizing)
    document["sizing"].push_back({{"factor", point.factor},
                                  {"capacity_bytes", point.capacity_bytes},
                                  {"capacity_tokens", point.capacity_tokens},
                                  {"hit_rate", point.hit_rate}});
  return document.dump(2) + '\n';
}

std::string describe_sizing(const replay_totals& totals) {
  table rows{{"with", "tokens", "hit rate"}};
  for (const auto& point : totals.sizing)
    rows.push_back({fmt::format("{}x", point.factor), with_commas(point.capacity_tokens),
                    fmt::format("{:.1f}%", 100 * point.hit_rate)});
  return totals.sizing.empty() ? "" : '\n' + format_table(rows);
}

/// `document` is the node's status, from after the requests.
status add_sizing(replay_totals& totals, const result<std::string>& document,
                  const kv_model& model) {
  TOWPATH_CHECK(document);
  const auto cluster = nlohmann::json::parse(*document).at("cluster");
  if (!cluster.contains("sizing"))
    return fail(errc::not_implemented, "the node is of an earlier release, which has no --sizing");
  for (const auto& point : cluster["sizing"]) {
    const std::uint64_t bytes = point.at("capacity_bytes");
    totals.sizing.push_back({point.at("factor"), bytes,
                             bytes / kv::footprint(model.block_bytes()) * trace_block_tokens,
                             point.at("hit_rate")});
  }
  return {};
}

std::string as_summary(const replay_totals& totals) {
  const auto rate = [&totals](std::uint64_t amount) {
    return static_cast<std::uint64_t>(static_cast<double>(amount) / totals.seconds);
  };
  return format_table({{"requests", with_commas(totals.requests)},
                       {"blocks", with_commas(totals.blocks)},
                       {"hits", fmt::format("{} ({})", with_commas(totals.hit_blocks),
                                            percent(totals.hit_blocks, totals.blocks))},
                       {"stored", format_size(totals.stored_bytes)},
                       {"loaded", format_size(totals.loaded_bytes) + ", all checked"},
                       {"mismatches", with_commas(totals.mismatches)},
                       {"round trips", fmt::format("at most {} a request", totals.max_round_trips)},
                       {"time", fmt::format("{:.2f} s, {} requests/s, {}/s", totals.seconds,
                                            with_commas(rate(totals.requests)),
                                            format_size(rate(totals.stored_bytes +
                                                             totals.loaded_bytes)))}}) +
         describe_sizing(totals);
}

result<replay_totals> run(const replay_options& options) {
  TOWPATH_TRY(bytes_per_token, parse_bytes_per_token(options.bytes_per_token));
  TOWPATH_TRY(seed, parse_flag("--seed", options.seed, 0, UINT64_MAX));
  const auto model = replay_model(bytes_per_token);
  TOWPATH_TRY(config, own_node(options, model));
  TOWPATH_TRY(requests, options.trace ? read_trace(*options.trace) : generate_chats(seed));
  if (options.node) {
    if (options.capacity_tokens || options.policy)
      log(log_level::warning,
          "--capacity-tokens and --policy do not change the node that --node names");
    std::list<kv_cache> caches;
    std::vector<kv_cache*> in_turn;
    for (const auto& address : split(*options.node, ',')) {
      TOWPATH_TRY(cache, kv_cache::connect(address, model, {.credentials = options.credentials}));
      in_turn.push_back(&caches.emplace_back(std::move(cache)));
    }
    TOWPATH_TRY(totals, run_requests(in_turn, requests));
    if (options.sizing)
      TOWPATH_CHECK(add_sizing(
          totals, node_status(split(*options.node, ',')[0], options.credentials), model));
    return totals;
  }
  TOWPATH_CHECK(
      check_memory(config.memory, "a node for that --capacity-tokens and --bytes-per-token"));
  TOWPATH_TRY(node, child_node::start(config.memory, config.policy, model));
  TOWPATH_TRY(totals, run_requests({&node->cache()}, requests));
  if (options.sizing)
    TOWPATH_CHECK(add_sizing(totals, node->status_document(), model));
  return totals;
}

} // namespace

status replay(const replay_options& options) {
  TOWPATH_TRY(totals, run(options));
  TOWPATH_CHECK(print(options.json ? as_json(totals) : as_summary(totals)));
  if (totals.mismatches != 0)
    return fail(errc::internal, "{} blocks came back with the wrong bytes", totals.mismatches);
  return {};
}

} // namespace towpath::cli
