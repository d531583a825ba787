#include <towpath/cli/bench/suites.hpp>

#include <towpath/cli/bench/process_use.hpp>
#include <towpath/cli/child_node.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>

#include <random>
#include <thread>

namespace towpath::cli {
namespace {

// The smallest block there is, so that the index is what gets measured.
constexpr std::uint32_t block_bytes = 64;
constexpr std::size_t request_blocks = 100;
constexpr std::size_t requests_per_trial = 400;
constexpr std::uint64_t few_blocks = 100'000;
constexpr std::uint64_t many_blocks = 1'000'000;
constexpr auto idle_time = std::chrono::seconds{3};

/// A full node, and a client that keeps loading old prompts and storing new ones.
class churn {
public:
  status start(std::uint64_t blocks) {
    TOWPATH_TRY(node,
                child_node::start(blocks * block_bytes, "",
                                  {"towpath/bench", "1", dtype::u8, 1, {{1, block_bytes, 0}}}));
    node_ = std::move(node);
    const auto view =
        tensor_view::contiguous(bytes_.data(), dtype::u8, {1, request_blocks, block_bytes});
    TOWPATH_TRY(tensors, kv_tensors::dense({{view}}));
    tensors_ = tensors;
    capacity_ = static_cast<token_id>(blocks / request_blocks);
    while (prompts_ < capacity_)
      TOWPATH_CHECK(store(*keys_of(prompts_++)));
    return {};
  }

  /// Seconds a request. The keys are hashed beforehand, since that costs the same at any size.
  result<double> run() {
    std::vector<std::pair<kv_keys, kv_keys>> requests;
    // From the newer half, nearly all of which is still cached.
    for (; requests.size() < requests_per_trial; ++prompts_)
      requests.emplace_back(
          *keys_of(prompts_ - 1 - static_cast<token_id>(random_() % (capacity_ / 2))),
          *keys_of(prompts_));
    std::size_t hits = 0;
    auto seconds =
        time_each(requests.size(), [this, &hits, next = requests.begin()]() mutable -> status {
          TOWPATH_TRY(loaded, node_->cache().load(next->first, tensors_));
          hits += loaded;
          return store(next++->second);
        });
    if (seconds && hits < requests.size() * request_blocks * 9 / 10)
      return fail(errc::internal, "the benchmark missed prompts that should be cached");
    return seconds;
  }

  pid_t node() const { return node_->pid(); }

private:
  result<kv_keys> keys_of(token_id prompt) {
    return node_->cache().keys(std::vector<token_id>(request_blocks, prompt));
  }

  status store(const kv_keys& keys) {
    TOWPATH_TRY(counts, node_->cache().store(keys, tensors_));
    if (counts.stored != request_blocks)
      return fail(errc::internal, "the benchmark could not store a whole prompt");
    return {};
  }

  std::vector<std::byte> bytes_ = std::vector<std::byte>(request_blocks * block_bytes);
  std::unique_ptr<child_node> node_;
  kv_tensors tensors_;
  token_id capacity_ = 0;
  token_id prompts_ = 0;
  std::mt19937_64 random_{1};
};

result<bench_row> memory_row(pid_t node) {
  constexpr auto budget = many_blocks * block_bytes;
  TOWPATH_TRY(peak, memory_of(node, "VmHWM:"));
  TOWPATH_TRY(shared, memory_of(node, "RssShmem:"));
  // The node need not have mapped all of its arena, but it pays for all of it.
  const auto used = static_cast<double>(peak + budget - std::min(budget, shared)) / mib;
  const auto allowed = static_cast<double>(budget + 64 * mib + 160 * many_blocks) / mib;
  return bench_row{"kv.memory", used,          "MiB", "budget + 64 MiB + 160 B a block",
                   allowed,     allowed / used};
}

result<bench_row> idle_row(pid_t node) {
  TOWPATH_TRY(before, cpu_seconds_of(node));
  std::this_thread::sleep_for(idle_time);
  TOWPATH_TRY(after, cpu_seconds_of(node));
  // The clock's resolution stands in for zero, which has no ratio.
  const auto percent =
      100 * std::max(after - before, 1e-9) / static_cast<double>(idle_time.count());
  return bench_row{"kv.idle", percent, "% of a core", "allowance", 1, 1 / percent};
}

} // namespace

result<bench_rows> measure_kv_scale(const bench_options&) {
  churn few;
  churn many;
  TOWPATH_CHECK(few.start(few_blocks));
  TOWPATH_CHECK(many.start(many_blocks));
  TOWPATH_TRY(times, compare(
                         "kv.scale", [&] { return many.run(); }, [&] { return few.run(); }));
  TOWPATH_TRY(memory, memory_row(many.node()));
  TOWPATH_TRY(idle, idle_row(many.node()));
  return bench_rows{times.as_latency("kv.scale", "the same with 100,000 blocks"), memory, idle};
}

} // namespace towpath::cli
