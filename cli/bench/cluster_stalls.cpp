#include <towpath/cli/bench/suites.hpp>

#include <towpath/cli/child_node.hpp>
#include <towpath/cli/progress.hpp>
#include <towpath/client/node_admin.hpp>
#include <towpath/core/fail.hpp>

#include <nlohmann/json.hpp>

#include <csignal>
#include <future>

#include <sys/wait.h>

namespace towpath::cli {
namespace {

using namespace std::chrono_literals;

// The smallest block there is, so that the index is what gets measured.
constexpr std::uint32_t block_bytes = 64;
constexpr std::size_t prompt_blocks = 100;
constexpr std::size_t prompts = 40'000;
constexpr std::uint64_t blocks = prompts * prompt_blocks;
constexpr double allowed_ms = 20;
constexpr duration longest_event = 2min;

// Work goes on for a moment after its visible end, such as noting what a member took with it.
constexpr duration aftermath = 1s;

kv_model bench_model() {
  return {"towpath/bench", "1", dtype::u8, 1, {{1, block_bytes, 0}}};
}

class cluster {
public:
  result<std::unique_ptr<child_node>> start_node(const child_node* member) const {
    std::vector<std::string> flags{"--memory", std::to_string(blocks * block_bytes),
                                   "--drain-timeout", "2m"};
    if (member != nullptr)
      flags.insert(flags.end(), {"--join", member->address()});
    return child_node::start(std::move(flags), credentials_.path());
  }

  result<kv_cache> connect(const child_node& node) const {
    return kv_cache::connect(node.address(), bench_model(), {.credentials = credentials_.path()});
  }

  /// Until the node's status has at least `least` at this JSON pointer.
  status wait_for(const child_node& node, const char* where, std::uint64_t least) const {
    for (const auto end = steady_clock::now() + longest_event; steady_clock::now() < end;) {
      TOWPATH_TRY(text, node_status(node.address(), credentials_.path()));
      if (nlohmann::json::parse(text).at(nlohmann::json::json_pointer{where}) >= least)
        return {};
      std::this_thread::sleep_for(200ms);
    }
    return fail(errc::timeout, "the status of the benchmark's node never had {} at {}", least,
                where);
  }

  status purge(const child_node& node) const {
    TOWPATH_TRY(counts, purge_node(node.address(), {}, credentials_.path()));
    if (counts.at(0).blocks != blocks)
      return fail(errc::internal, "the benchmark's purge took {} blocks", counts[0].blocks);
    return {};
  }

private:
  scratch_folder credentials_;
};

status fill(kv_cache& cache) {
  std::vector<std::byte> bytes(prompt_blocks * block_bytes);
  TOWPATH_TRY(tensors, kv_tensors::dense({{tensor_view::contiguous(
                           bytes.data(), dtype::u8, {1, prompt_blocks, block_bytes})}}));
  progress_bar progress{"storing", prompts};
  for (token_id prompt = 0; prompt < prompts; ++prompt, progress.step())
    TOWPATH_CHECK(cache.store(*cache.keys(std::vector(prompt_blocks, prompt)), tensors));
  return {};
}

/// Looks up a prompt every millisecond during `event`. Each is a block longer than what was stored,
/// so that the node has to ask its members.
result<bench_row> watch(std::string name, kv_cache& cache, const std::function<status()>& event) {
  auto outcome = std::async(std::launch::async, [&event] {
    auto done = event();
    std::this_thread::sleep_for(aftermath);
    return done;
  });
  duration longest{};
  for (token_id turn = 0; outcome.wait_for(1ms) != std::future_status::ready; ++turn) {
    TOWPATH_TRY(keys, cache.keys(std::vector(prompt_blocks + 1,
                                             static_cast<token_id>(turn * 7919 % prompts))));
    const auto start = steady_clock::now();
    TOWPATH_CHECK(cache.lookup(keys));
    longest = std::max(longest, steady_clock::now() - start);
  }
  TOWPATH_CHECK(outcome.get());
  const auto worst = std::chrono::duration<double, std::milli>{longest}.count();
  return bench_row{std::move(name), worst, "ms", "allowance", allowed_ms, allowed_ms / worst};
}

status stop(const child_node& node) {
  siginfo_t ended{};
  if (::kill(node.pid(), SIGTERM) != 0 ||
      ::waitid(P_PID, node.pid(), &ended, WEXITED | WNOWAIT) != 0)
    return fail_errno(errc::io, "cannot stop the benchmark's node");
  return {};
}

} // namespace

result<bench_rows> measure_cluster_stalls(const bench_options&) {
  const cluster nodes;
  TOWPATH_TRY(first, nodes.start_node(nullptr));
  TOWPATH_TRY(at_first, nodes.connect(*first));
  TOWPATH_CHECK(fill(at_first));
  TOWPATH_TRY(quiet, watch("cluster.quiet", at_first, [] { return status{}; }));

  // A child ends with the thread that has started it, so it starts here, and another thread
  // watches.
  std::unique_ptr<child_node> second;
  std::promise<void> started;
  auto joined = std::async(std::launch::async, [&] {
    return watch("cluster.join", at_first, [&] {
      started.get_future().wait();
      return second ? nodes.wait_for(*second, "/directory_entries", blocks) : status{};
    });
  });
  auto made = nodes.start_node(first.get());
  second = made ? std::move(*made) : nullptr;
  started.set_value();
  TOWPATH_TRY(join, joined.get());
  TOWPATH_CHECK(made);

  TOWPATH_TRY(at_second, nodes.connect(*second));
  TOWPATH_TRY(leave, watch("cluster.leave", at_second, [&] { return stop(*first); }));
  TOWPATH_CHECK(nodes.wait_for(*second, "/tiers/0/blocks", blocks));

  TOWPATH_TRY(third, nodes.start_node(second.get()));
  TOWPATH_CHECK(nodes.wait_for(*third, "/directory_entries", blocks));
  TOWPATH_TRY(purge, watch("cluster.purge", at_second, [&] { return nodes.purge(*second); }));
  return bench_rows{quiet, join, leave, purge};
}

} // namespace towpath::cli
