#include <towpath/cli/bench/suites.hpp>

#include <towpath/cli/bench/baselines.hpp>
#include <towpath/cli/child_node.hpp>
#include <towpath/cli/pattern.hpp>
#include <towpath/client/kv_worker.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/mapping.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

namespace towpath::cli {
namespace {

// Llama 3 8B in bf16, whose blocks of 16 tokens have 2 MiB.
constexpr std::int64_t layers = 32;
constexpr std::int64_t heads = 8;
constexpr std::int64_t head_size = 128;
constexpr std::int64_t block_tokens = 16;

constexpr std::uint64_t working_set = gib;
constexpr std::int64_t pages = 512;
constexpr std::size_t prompt_tokens = 4096;
constexpr std::size_t prompt_blocks = prompt_tokens / block_tokens;
constexpr std::size_t prompts = pages / prompt_blocks;
constexpr std::size_t lookups = 500;

kv_model bench_model() {
  return {"towpath/bench", "1", dtype::bf16, block_tokens,
          std::vector<layer_shape>(layers, {heads, head_size, head_size})};
}

std::vector<tensor_view> views_of(const mapping& memory, paged_layout layout) {
  const bool tokens_first = layout == paged_layout::kv_page_token_head;
  const auto shape =
      layout == paged_layout::page_head_token_kv
          ? std::vector{pages, heads, block_tokens, 2 * head_size}
          : std::vector<std::int64_t>{2, pages, tokens_first ? block_tokens : heads,
                                      tokens_first ? heads : block_tokens, head_size};
  std::vector<tensor_view> views;
  views.reserve(layers);
  for (std::int64_t layer = 0; layer < layers; ++layer)
    views.push_back(tensor_view::contiguous(memory.data() + layer * (working_set / layers),
                                            dtype::bf16, shape));
  return views;
}

/// An engine's paged tensors, with each prompt's blocks in random pages.
result<std::vector<kv_tensors>> place_prompts(const mapping& memory, paged_layout layout) {
  TOWPATH_TRY(tensors, kv_tensors::paged(views_of(memory, layout), layout));
  std::vector<std::int64_t> order(pages);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937_64{1});
  std::vector<kv_tensors> placed;
  for (auto first = order.begin(); first != order.end(); first += prompt_blocks)
    placed.push_back(tensors.at_pages({first, first + prompt_blocks}));
  return placed;
}

status expect_whole_prompt(const result<std::size_t>& blocks) {
  TOWPATH_CHECK(blocks);
  if (*blocks != prompt_blocks)
    return fail(errc::internal, "the benchmark got {} of a prompt's {} blocks", *blocks,
                prompt_blocks);
  return {};
}

class speed_bench {
public:
  speed_bench(kv_cache& cache, mapping source, mapping destination)
      : cache_(cache), source_(std::move(source)), destination_(std::move(destination)) {
    pattern{0}.fill(
        {reinterpret_cast<std::uint64_t*>(source_.data()), working_set / sizeof(std::uint64_t)});
  }

  status measure_copies(paged_layout layout, const std::string& suffix, bench_rows& rows) {
    TOWPATH_TRY(from, place_prompts(source_, layout));
    TOWPATH_TRY(into, place_prompts(destination_, layout));
    const auto copy = [this] {
      return time_memcpy(destination_.data(), {source_.data(), working_set});
    };
    TOWPATH_TRY(stores, compare(
                            "kv.store" + suffix, [&] { return store_new_prompts(from); }, copy));
    TOWPATH_TRY(loads, compare(
                           "kv.load" + suffix, [&] { return load_prompts(into); }, copy));
    TOWPATH_CHECK(verify([&] { return load_prompts(into); }));
    rows.push_back(stores.as_bandwidth("kv.store" + suffix, "memcpy", working_set));
    rows.push_back(loads.as_bandwidth("kv.load" + suffix, "memcpy", working_set));
    return {};
  }

  /// Loads through `remote`, which holds nothing itself.
  status measure_remote(kv_cache& remote, bench_rows& rows) {
    constexpr auto layout = paged_layout::kv_page_token_head;
    TOWPATH_TRY(from, place_prompts(source_, layout));
    TOWPATH_TRY(into, place_prompts(destination_, layout));
    TOWPATH_CHECK(store_new_prompts(from));
    const auto load = [&] {
      return time_prompts(
          [&](const kv_keys& keys, std::size_t prompt) { return remote.load(keys, into[prompt]); });
    };
    TOWPATH_TRY(times, compare("kv.load.remote", load, [this] {
                  return time_tcp_stream(destination_.data(), {source_.data(), working_set});
                }));
    TOWPATH_CHECK(verify(load));
    rows.push_back(times.as_bandwidth("kv.load.remote", "a plain loopback socket", working_set));
    return {};
  }

  /// Uses up the cache.
  status measure_layout_change(bench_rows& rows) {
    constexpr auto layout = paged_layout::page_head_token_kv;
    TOWPATH_TRY(from, place_prompts(source_, paged_layout::kv_page_token_head));
    TOWPATH_TRY(into, place_prompts(destination_, layout));
    TOWPATH_CHECK(store_new_prompts(from));
    TOWPATH_TRY(worker,
                kv_worker::start(std::move(cache_),
                                 {{"device", views_of(destination_, layout), layout, pages}}));
    const auto load = [&]() -> status {
      for (std::size_t prompt = 0; prompt < prompts; ++prompt) {
        TOWPATH_TRY(keys, worker.cache().keys(tokens_[prompt]));
        TOWPATH_CHECK(expect_whole_prompt(
            worker.transfer({.to = "device", .keys = keys, .to_blocks = *into[prompt].pages()})
                .wait()));
      }
      return {};
    };
    TOWPATH_TRY(times, compare(
                           "kv.load.layout", [&] { return time_each(1, load); },
                           [this] {
                             return time_memcpy(destination_.data(), {source_.data(), working_set});
                           }));
    rows.push_back(times.as_bandwidth("kv.load.layout", "memcpy", working_set));
    return {};
  }

  status measure_lookup(bench_rows& rows) {
    const auto look_up = [this]() -> status {
      TOWPATH_TRY(keys, cache_.keys(tokens_[0]));
      return expect_whole_prompt(cache_.lookup(keys));
    };
    TOWPATH_TRY(times, compare(
                           "kv.lookup", [&] { return time_each(lookups, look_up); },
                           [] { return time_tcp_round_trip(1); }));
    rows.push_back(times.as_latency("kv.lookup", "one loopback TCP round trip"));
    return {};
  }

private:
  status verify(const trial& load) {
    std::memset(destination_.data(), 0, working_set);
    TOWPATH_CHECK(load());
    if (std::memcmp(destination_.data(), source_.data(), working_set) != 0)
      return fail(errc::internal, "the benchmark loaded other bytes than it stored");
    return {};
  }

  /// Times `work` on every prompt, with the hashing of its tokens.
  template <class Work>
  result<double> time_prompts(Work work) {
    return time_each(1, [&]() -> status {
      for (std::size_t prompt = 0; prompt < prompts; ++prompt) {
        TOWPATH_TRY(keys, cache_.keys(tokens_[prompt]));
        TOWPATH_CHECK(expect_whole_prompt(work(keys, prompt)));
      }
      return {};
    });
  }

  /// The node is full, so each block evicts another.
  result<double> store_new_prompts(const std::vector<kv_tensors>& from) {
    for (auto& prompt : tokens_)
      std::ranges::generate(prompt, [this] { return next_token_++; });
    return time_prompts([&](const kv_keys& keys, std::size_t prompt) -> result<std::size_t> {
      TOWPATH_TRY(counts, cache_.store(keys, from[prompt]));
      return counts.stored;
    });
  }

  result<double> load_prompts(const std::vector<kv_tensors>& into) {
    return time_prompts(
        [&](const kv_keys& keys, std::size_t prompt) { return cache_.load(keys, into[prompt]); });
  }

  kv_cache& cache_;
  mapping source_;
  mapping destination_;
  std::vector<std::vector<token_id>> tokens_{prompts, std::vector<token_id>(prompt_tokens)};
  token_id next_token_ = 0;
};

result<bench_rows> with_node(const std::function<status(speed_bench&, bench_rows&)>& measure) {
  TOWPATH_CHECK(check_memory(3 * working_set, "the benchmark"));
  // The default policy may keep an old prompt in place of a new one that is to be loaded.
  TOWPATH_TRY(node, child_node::start(working_set, "lru", bench_model()));
  TOWPATH_TRY(source, mapping::anonymous(working_set));
  TOWPATH_TRY(destination, mapping::anonymous(working_set));
  speed_bench bench{node->cache(), std::move(source), std::move(destination)};
  bench_rows rows;
  TOWPATH_CHECK(measure(bench, rows));
  return rows;
}

} // namespace

result<bench_rows> measure_kv_speed(const bench_options&) {
  return with_node([](speed_bench& bench, bench_rows& rows) -> status {
    TOWPATH_CHECK(bench.measure_copies(paged_layout::kv_page_token_head, "", rows));
    TOWPATH_CHECK(bench.measure_copies(paged_layout::kv_page_head_token, ".heads_first", rows));
    return bench.measure_lookup(rows);
  });
}

result<bench_rows> measure_remote_load(const bench_options&) {
  TOWPATH_CHECK(check_memory(3 * working_set, "the benchmark"));
  const auto size = std::to_string(working_set);
  TOWPATH_TRY(holder, child_node::start({"--memory", size, "--client-write-limit", size, "--policy",
                                         "lru", "--log-level", "error"}));
  TOWPATH_TRY(other, child_node::start({"--memory", "4MiB", "--join", holder->address()},
                                       holder->credentials()));
  kv_cache_options options{.credentials = holder->credentials()};
  TOWPATH_TRY(local, kv_cache::connect(holder->address(), bench_model(), options));
  options.require = "tcp";
  TOWPATH_TRY(remote, kv_cache::connect(other->address(), bench_model(), options));
  TOWPATH_TRY(source, mapping::anonymous(working_set));
  TOWPATH_TRY(destination, mapping::anonymous(working_set));
  bench_rows rows;
  TOWPATH_CHECK(
      speed_bench{local, std::move(source), std::move(destination)}.measure_remote(remote, rows));
  return rows;
}

result<bench_rows> measure_layout_change(const bench_options&) {
  return with_node(&speed_bench::measure_layout_change);
}

} // namespace towpath::cli
