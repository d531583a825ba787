#include <towpath/cli/bench/suites.hpp>

#include <towpath/cli/bench/process_use.hpp>
#include <towpath/cli/child_node.hpp>
#include <towpath/client/backends.hpp>
#include <towpath/client/experts.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/host/loader.hpp>
#include <towpath/experts/router/local_forward.hpp>
#include <towpath/testing/random_batch.hpp>
#include <towpath/testing/random_checkpoint.hpp>

namespace towpath::cli {
namespace {

// One layer of Qwen3-30B-A3B.
constexpr detail::experts::random_model qwen{.experts = 128, .hidden = 2048, .intermediate = 768};
constexpr std::int64_t top_k = 8;
constexpr std::int64_t prefill_tokens = 512;
constexpr std::size_t decodes_per_trial = 64;
constexpr std::size_t peak_rounds = 5'000'000;

class expert_bench {
public:
  expert_bench(detail::experts::hosted_model model, detail::experts::expert_map weights)
      : model_(std::move(model)), weights_(std::move(weights)),
        engine_(model_.source->shape(), model_.kernel, usable_cores()) {
    for (const auto& name : backends().names("experts", "forward"))
      if (const auto kernel =
              detail::experts::select_kernel(detail::experts::weight_format::bf16, name);
          kernel && !kernel->functions.on_gpu)
        all_kernels_.push_back(kernel->functions);
  }

  static result<std::unique_ptr<expert_bench>> open(const expert_settings& settings) {
    TOWPATH_TRY(model, detail::experts::hosted_model::open(
                           settings, detail::experts::files_in(settings.checkpoint)));
    TOWPATH_TRY(weights, model.load(*model.choose({})));
    return std::make_unique<expert_bench>(std::move(model), std::move(weights));
  }

  result<bench_row> measure_decode(const std::string& name) {
    TOWPATH_TRY(times, compare(
                           name, [this] { return time_locally(1, decodes_per_trial); },
                           [this] { return seconds_to_read() * top_k / qwen.experts; }));
    return times.as_bandwidth(name, "memory read", top_k * model_.source->shape().bytes());
  }

  result<bench_row> measure_prefill() {
    constexpr double operations =
        2.0 * 3 * qwen.hidden * qwen.intermediate * prefill_tokens * top_k;
    TOWPATH_TRY(
        times, compare(
                   "experts.prefill", [this] { return time_locally(prefill_tokens, 1); },
                   [this] { return std::max(seconds_to_read(), operations / peak_operations()); }));
    return bench_row{"experts.prefill", operations / times.seconds / 1e9,          "GFLOP/s",
                     "roofline",        operations / times.baseline_seconds / 1e9, times.ratio};
  }

  result<bench_rows> measure_remote(const expert_settings& settings) {
    TOWPATH_TRY(host, child_node::start(
                          {"--experts", settings.checkpoint, "--experts-kernel", settings.kernel}));
    TOWPATH_TRY(remote,
                experts::connect({{host->address(), "shm"}}, {.credentials = host->credentials()}));
    const auto forward = [&remote](const detail::experts::token_batch& batch) {
      return remote.forward(batch.layer, batch.x, batch.expert_ids, batch.weights, batch.out);
    };
    TOWPATH_TRY(times,
                compare(
                    "experts.remote", [&] { return time_batches(1, decodes_per_trial, forward); },
                    [this] { return time_locally(1, decodes_per_trial); }));
    const detail::experts::random_batch here{model_.identity, prefill_tokens, top_k, dtype::bf16,
                                             0};
    const detail::experts::random_batch there{model_.identity, prefill_tokens, top_k, dtype::bf16,
                                              0};
    TOWPATH_CHECK(forward_locally(engine_, weights_, here.views, scratch_));
    TOWPATH_CHECK(forward(there.views));
    if (here.out != there.out)
      return fail(errc::internal, "the host gave other bits than this process");
    TOWPATH_TRY(peak, memory_of(host->pid(), "VmHWM:"));
    const auto used = static_cast<double>(peak) / mib;
    const auto allowed =
        1.1 * static_cast<double>(qwen.experts * model_.source->shape().bytes()) / mib + 128;
    return bench_rows{times.as_latency("experts.remote", "the same in this process"),
                      {"experts.memory", used, "MiB", "1.1 times the weights + 128 MiB", allowed,
                       allowed / used}};
  }

private:
  /// Each call has a routing of its own.
  result<double>
  time_batches(std::int64_t tokens, std::size_t calls,
               const std::function<status(const detail::experts::token_batch&)>& forward) {
    std::vector<detail::experts::random_batch> batches;
    while (batches.size() < calls)
      batches.emplace_back(model_.identity, tokens, top_k, dtype::bf16, ++seed_);
    return time_each(calls,
                     [&, next = batches.begin()]() mutable { return forward(next++->views); });
  }

  result<double> time_locally(std::int64_t tokens, std::size_t calls) {
    return time_batches(tokens, calls, [this](const detail::experts::token_batch& batch) {
      return forward_locally(engine_, weights_, batch, scratch_);
    });
  }

  /// The best that any kernel's plain loop does on all cores.
  template <class Work>
  double best_rate(std::size_t tasks, Work work) {
    double best = 0;
    for (const auto& kernel : all_kernels_) {
      std::atomic<double> done{0};
      const auto seconds = time_each(1, [&] {
        cores_.for_each(tasks, cores_.threads(),
                        [&](std::size_t task) { done += work(kernel, task); });
        return status{};
      });
      best = std::max(best, done / *seconds);
    }
    return best;
  }

  /// For all of the layer's weights.
  double seconds_to_read() {
    return 1 / best_rate(qwen.experts, [this](const detail::experts::expert_kernel& kernel,
                                              std::size_t task) {
             const auto& memory = weights_.at({0, static_cast<std::uint32_t>(task)})->memory;
             kernel.read_memory(memory.data(), model_.source->shape().bytes());
             return 1.0 / qwen.experts;
           });
  }

  double peak_operations() {
    return best_rate(4 * cores_.threads(),
                     [](const detail::experts::expert_kernel& kernel, std::size_t) {
                       return kernel.peak_operations(peak_rounds);
                     });
  }

  detail::experts::hosted_model model_;
  detail::experts::expert_map weights_;
  detail::experts::engine engine_;
  thread_pool cores_{usable_cores()};
  std::vector<detail::experts::expert_kernel> all_kernels_;
  byte_buffer scratch_;
  std::uint64_t seed_ = 0;
};

} // namespace

result<bench_rows> measure_experts(const bench_options& options) {
  set_log_level(log_level::warning);
  TOWPATH_CHECK(
      backends().select({"experts", "forward"}, backend_choice{}.with("experts", options.kernel)));
  const scratch_folder folder{options.disk};
  if (folder.path().empty())
    return fail_errno(errc::invalid_argument, "cannot make a folder in {}", options.disk);
  TOWPATH_CHECK(save_checkpoint(random_checkpoint(qwen), folder.path()));
  expert_settings settings{
      .checkpoint = folder.path(), .quantize = "int4", .kernel = options.kernel};
  TOWPATH_TRY(bench, expert_bench::open(settings));
  TOWPATH_TRY(int4, bench->measure_decode("experts.decode.int4"));
  bench = nullptr;
  settings.quantize.clear();
  TOWPATH_TRY(plain, expert_bench::open(settings));
  TOWPATH_TRY(decode, plain->measure_decode("experts.decode"));
  TOWPATH_TRY(prefill, plain->measure_prefill());
  TOWPATH_TRY(rows, plain->measure_remote(settings));
  rows.insert(rows.begin(), {decode, int4, prefill});
  return rows;
}

} // namespace towpath::cli
