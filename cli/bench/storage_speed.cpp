#include <towpath/cli/bench/suites.hpp>

#include <towpath/cli/bench/plain_storage.hpp>
#include <towpath/cli/child_node.hpp>
#include <towpath/cli/pattern.hpp>
#include <towpath/cli/scratch_folder.hpp>
#include <towpath/client/kv_worker.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/mapping.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/random.hpp>
#include <towpath/core/units.hpp>
#include <towpath/kv/tiers/disk/disk_tier.hpp>

#include <cstring>

namespace towpath::cli {
namespace {

// Llama 3 8B in bf16, which has 128 KiB a token.
constexpr std::int64_t layers = 32;
constexpr std::int64_t heads = 8;
constexpr std::int64_t head_size = 128;
constexpr std::uint64_t token_bytes = layers * 2 * heads * head_size * 2;

constexpr std::uint32_t small_block_tokens = 16;
constexpr std::uint32_t large_block_tokens = 256;
constexpr std::size_t prompts = 8;

/// Stores and loads through a node whose memory holds one trial's blocks, so that those of the
/// trial before are only in its slow tier.
class tier_bench {
public:
  tier_bench(std::uint64_t bytes, std::uint32_t block_tokens)
      : bytes_(bytes), model_{"towpath/bench", "1", dtype::bf16, block_tokens,
                              std::vector<layer_shape>(layers, {heads, head_size, head_size})} {}

  result<bench_rows> run(const std::string& tier, const std::string& suffix,
                         std::vector<std::string> flags, plain_storage& plain) {
    TOWPATH_CHECK(check_memory(4 * bytes_, "the benchmark"));
    TOWPATH_TRY(source, mapping::anonymous(bytes_));
    TOWPATH_TRY(destination, mapping::anonymous(bytes_));
    pattern{0}.fill({reinterpret_cast<std::uint64_t*>(source.data()), bytes_ / 8});
    TOWPATH_TRY(node, child_node::start(bytes_, "lru", model_, std::move(flags)));
    TOWPATH_TRY(worker, kv_worker::start(std::move(node->cache()), {}));
    auto& cache = worker.cache();
    TOWPATH_TRY(writes, compare(
                            tier + ".write" + suffix, [&] { return store_new(cache, source); },
                            [&] { return plain.time_write(); }));
    TOWPATH_TRY(reads, compare(
                           tier + ".read" + suffix, [&] { return read_older(worker, tier); },
                           [&] { return plain.time_read(); }));
    TOWPATH_TRY(loads, compare(
                           tier + ".load" + suffix, [&] { return load_older(cache, destination); },
                           [&] { return plain.time_read(); }));
    if (std::memcmp(source.data(), destination.data(), bytes_) != 0)
      return fail(errc::internal, "the benchmark loaded other bytes than it stored");
    // Nothing is left in a bucket. The disk's blocks are for measuring recovery.
    for (const auto& set : sets_)
      for (const auto& keys : tier == "s3" ? set : std::vector<kv_keys>{})
        TOWPATH_CHECK(cache.remove(keys));
    TOWPATH_CHECK(cache.flush());
    return bench_rows{writes.as_bandwidth(tier + ".write" + suffix, plain.name(), bytes_),
                      reads.as_bandwidth(tier + ".read" + suffix, plain.name(), bytes_),
                      loads.as_bandwidth(tier + ".load" + suffix, plain.name(), bytes_)};
  }

private:
  std::int64_t blocks_per_prompt() const {
    return static_cast<std::int64_t>(bytes_ / model_.block_bytes() / prompts);
  }

  result<kv_tensors> pages_of(const mapping& memory, std::size_t prompt) const {
    return kv_tensors::paged(
        std::vector{tensor_view::contiguous(
            memory.data() + bytes_ / prompts * prompt, dtype::bf16,
            {blocks_per_prompt(), layers, 2, model_.block_tokens, heads, head_size})},
        paged_layout::fully_contiguous);
  }

  result<double> store_new(kv_cache& cache, const mapping& source) {
    // The tier has room for two sets. Deleting is no part of the baseline either.
    for (const auto& keys : sets_[0])
      TOWPATH_CHECK(cache.remove(keys));
    TOWPATH_CHECK(cache.flush());
    sets_[0] = std::exchange(sets_[1], {});
    return time_each(1, [&]() -> status {
      for (std::size_t prompt = 0; prompt < prompts; ++prompt) {
        const std::vector<token_id> tokens(blocks_per_prompt() * model_.block_tokens,
                                           ++last_prompt_);
        TOWPATH_TRY(keys, cache.keys(tokens));
        TOWPATH_TRY(pages, pages_of(source, prompt));
        TOWPATH_TRY(counts, cache.store(keys, pages));
        TOWPATH_CHECK(expect_all(counts.stored));
        sets_[1].push_back(keys);
      }
      return cache.flush();
    });
  }

  /// Times the operations that `start` makes for the prompts that memory does not have.
  template <class Start>
  result<double> time_older(Start start) {
    std::swap(sets_[0], sets_[1]);
    return time_each(1, [&]() -> status {
      std::vector<decltype(start(0))> started;
      started.reserve(prompts);
      for (std::size_t prompt = 0; prompt < prompts; ++prompt)
        started.push_back(start(prompt));
      for (auto& each : started) {
        TOWPATH_TRY(blocks, each.wait());
        TOWPATH_CHECK(expect_all(blocks));
      }
      return {};
    });
  }

  result<double> read_older(kv_worker& worker, const std::string& tier) {
    return time_older([&](std::size_t prompt) {
      return worker.transfer({tier, "memory", sets_[1][prompt]});
    });
  }

  result<double> load_older(kv_cache& cache, const mapping& destination) {
    return time_older([&](std::size_t prompt) {
      return cache.load_async(sets_[1][prompt], *pages_of(destination, prompt));
    });
  }

  status expect_all(std::size_t blocks) const {
    if (std::cmp_not_equal(blocks, blocks_per_prompt()))
      return fail(errc::internal, "the benchmark moved {} of a prompt's {} blocks", blocks,
                  blocks_per_prompt());
    return {};
  }

  std::uint64_t bytes_;
  kv_model model_;
  std::array<std::vector<kv_keys>, 2> sets_;
  token_id last_prompt_ = 0;
};

/// Opens the directory that a killed node has left, as a node does at its start.
result<bench_row> measure_recovery(const disk_settings& settings, std::uint64_t bytes,
                                   plain_storage& plain) {
  constexpr int sets = 2;
  const auto recover = [&]() -> status {
    TOWPATH_TRY(disk, kv::disk::open_disk(settings));
    TOWPATH_TRY(found, disk->list(never));
    if (found.blocks.empty() || found.blocks.size() * found.spaces[0].block_bytes != sets * bytes)
      return fail(errc::internal, "recovery found {} blocks, not all", found.blocks.size());
    return {};
  };
  const auto read_all = [&plain]() -> result<double> {
    TOWPATH_TRY(seconds, plain.time_read());
    return seconds * sets;
  };
  TOWPATH_TRY(times, compare(
                         "disk.recover", [&] { return time_each(1, recover); }, read_all));
  return times.as_latency("disk.recover", "reading as many bytes");
}

} // namespace

result<bench_rows> measure_disk(const bench_options& options) {
  constexpr std::uint64_t bytes = 512 * mib;
  bench_rows rows;
  for (const auto tokens : {small_block_tokens, large_block_tokens}) {
    const scratch_folder folder{options.disk};
    if (folder.path().empty())
      return fail_errno(errc::invalid_argument, "cannot make a folder in {}", options.disk);
    const disk_settings settings{{folder.path() + "/tier"}, 2 * bytes + 8 * mib};
    TOWPATH_TRY(plain, plain_direct_io(folder.path() + "/plain", bytes, tokens * token_bytes));
    TOWPATH_TRY(measured,
                tier_bench{bytes, tokens}.run("disk", tokens == small_block_tokens ? "" : ".32m",
                                              {"--disk", settings.directories[0], "--disk-size",
                                               std::to_string(settings.size)},
                                              *plain));
    rows.insert(rows.end(), measured.begin(), measured.end());
    if (tokens == small_block_tokens) {
      TOWPATH_TRY(recovery, measure_recovery(settings, bytes, *plain));
      rows.push_back(recovery);
    }
  }
  return rows;
}

result<bench_rows> measure_s3(const bench_options& options) {
  if (options.s3.empty()) {
    log(log_level::info, "the s3 rows are skipped: they need --s3 URL");
    return bench_rows{};
  }
  constexpr std::uint64_t bytes = 256 * mib;
  const auto url =
      options.s3.substr(0, options.s3.find_last_not_of('/') + 1) + "/bench-" + random_token(4);
  TOWPATH_TRY(plain, plain_requests({url}, bytes, small_block_tokens * token_bytes));
  return tier_bench{bytes, small_block_tokens}.run("s3", "", {"--s3", url}, *plain);
}

} // namespace towpath::cli
