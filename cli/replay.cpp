#include <towpath/cli/commands.hpp>

#include <towpath/cli/child_node.hpp>
#include <towpath/cli/output.hpp>
#include <towpath/cli/replay/replayer.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/text.hpp>
#include <towpath/kv/footprint.hpp>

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
  const node_config config{.memory =
                               tokens / trace_block_tokens * kv::footprint(model.block_bytes()),
                           .policy = options.policy.value_or("")};
  TOWPATH_CHECK(config.validate());
  return config;
}

std::string as_json(const replay_totals& totals) {
  return fmt::format(R"({{
  "requests": {},
  "blocks": {},
  "hit_blocks": {},
  "stored_bytes": {},
  "loaded_bytes": {},
  "mismatches": {},
  "max_round_trips": {},
  "seconds": {:.6f}
}}
)",
                     totals.requests, totals.blocks, totals.hit_blocks, totals.stored_bytes,
                     totals.loaded_bytes, totals.mismatches, totals.max_round_trips,
                     totals.seconds);
}

std::string as_summary(const replay_totals& totals) {
  const auto rate = [&totals](std::uint64_t amount) {
    return static_cast<std::uint64_t>(static_cast<double>(amount) / totals.seconds);
  };
  return format_table(
      {{"requests", with_commas(totals.requests)},
       {"blocks", with_commas(totals.blocks)},
       {"hits", fmt::format("{} ({})", with_commas(totals.hit_blocks),
                            percent(totals.hit_blocks, totals.blocks))},
       {"stored", format_size(totals.stored_bytes)},
       {"loaded", format_size(totals.loaded_bytes) + ", all checked"},
       {"mismatches", with_commas(totals.mismatches)},
       {"round trips", fmt::format("at most {} a request", totals.max_round_trips)},
       {"time", fmt::format("{:.2f} s, {} requests/s, {}/s", totals.seconds,
                            with_commas(rate(totals.requests)),
                            format_size(rate(totals.stored_bytes + totals.loaded_bytes)))}});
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
    return run_requests(in_turn, requests);
  }
  TOWPATH_CHECK(
      check_memory(config.memory, "a node for that --capacity-tokens and --bytes-per-token"));
  TOWPATH_TRY(node, child_node::start(config.memory, config.policy, model));
  return run_requests({&node->cache()}, requests);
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
