#include <towpath/cli/bench/suites.hpp>

#include <towpath/cli/bench/gpu_interference.hpp>
#include <towpath/cli/bench/relay_sender.hpp>
#include <towpath/cli/child_node.hpp>
#include <towpath/cli/pattern.hpp>
#include <towpath/client/backends.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/log.hpp>
#include <towpath/experts/host/loader.hpp>
#include <towpath/experts/router/local_forward.hpp>
#include <towpath/testing/random_batch.hpp>
#include <towpath/testing/random_checkpoint.hpp>

#include <algorithm>
#include <thread>

namespace towpath::cli {
namespace {

constexpr device_id first_gpu{device_kind::cuda};
constexpr std::uint64_t working_set = relay_gpu_bytes;

// As in the suites for the CPU: Llama 3 8B's blocks of 2 MiB, and one layer of Qwen3-30B-A3B.
constexpr std::int64_t layers = 32;
constexpr std::int64_t pages = working_set / (2 * mib);
constexpr detail::experts::random_model qwen{.experts = 128, .hidden = 2048, .intermediate = 768};
constexpr std::int64_t top_k = 8;
constexpr std::size_t decodes_per_trial = 64;

// Llama 3 8B's up projection, for a prefill of 4096 tokens.
constexpr gpu::matrix_product prefill{.rows = 4096, .inputs = 4096, .outputs = 14336};
constexpr std::size_t round_trips_per_trial = 4;

class gpu_bench {
public:
  status start() {
    TOWPATH_TRY(way, gpu::open(first_gpu));
    way_ = way;
    TOWPATH_TRY(queue, way->hardware().make_stream());
    queue_ = std::move(queue);
    for (auto* each : {&source_, &destination_, &pinned_}) {
      TOWPATH_TRY(memory, each == &pinned_ ? way->hardware().allocate_pinned(working_set)
                                           : way->hardware().allocate(working_set));
      *each = memory;
    }
    pattern{0}.fill(pinned_words(working_set));
    return copy(source_, pinned_, working_set);
  }

  status measure_relay(relay_sender& sender, const relay_options& options) {
    TOWPATH_TRY(receiver, create_relay("cuda", options));
    for (const bool whole : {true, false}) {
      const auto bytes = whole ? working_set : relay_tensor_bytes;
      const auto transfer = [&]() -> status {
        TOWPATH_TRY(metadata, sender.put_from_gpu(whole));
        const auto into = tensor_view::contiguous(gpu::pointer_to(destination_.start), dtype::u64,
                                                  metadata.tensors[0].shape, first_gpu);
        TOWPATH_CHECK(receiver->get_async(metadata, {into}, {}).wait_for_completion());
        return sender.completion();
      };
      TOWPATH_CHECK(add_row(whole ? "relay.cuda" : "relay.cuda.64m", transfer, bytes,
                            "a device-to-device copy", destination_, source_));
      TOWPATH_CHECK(verify(transfer, bytes));
    }
    return {};
  }

  status measure_kv(bool with_products) {
    const kv_model model{"towpath/bench", "1", dtype::bf16, 16,
                         std::vector<layer_shape>(layers, {8, 128, 128})};
    TOWPATH_TRY(node, child_node::start(working_set + working_set / 8, "lru", model));
    auto& cache = node->cache();
    TOWPATH_TRY(from, pages_in(source_));
    TOWPATH_TRY(into, pages_in(destination_));
    kv_keys keys;
    const auto expect_all = [](std::size_t blocks) {
      return blocks == pages ? status{} : fail(errc::internal, "only {} blocks were moved", blocks);
    };
    token_id number = 0;
    const auto store = [&]() -> status {
      TOWPATH_TRY(fresh, cache.keys(std::vector(pages * model.block_tokens, ++number)));
      TOWPATH_TRY(counts, cache.store(keys = fresh, from));
      return expect_all(counts.stored);
    };
    const auto load = [&]() -> status {
      TOWPATH_TRY(blocks, cache.load(keys, into));
      return expect_all(blocks);
    };
    // The first store has the arena pinned in the background, which the rows are not about.
    TOWPATH_CHECK(store());
    std::this_thread::sleep_for(std::chrono::seconds{1});
    constexpr auto baseline = "one contiguous pinned copy";
    TOWPATH_CHECK(add_row("kv.store.cuda", store, working_set, baseline, pinned_, source_));
    TOWPATH_CHECK(add_row("kv.load.cuda", load, working_set, baseline, destination_, pinned_));
    TOWPATH_CHECK(verify(load, working_set));
    if (!with_products)
      return {};
    const auto both = [&]() -> status {
      for (std::size_t trip = 0; trip < round_trips_per_trial; ++trip) {
        TOWPATH_CHECK(store());
        TOWPATH_CHECK(load());
      }
      return {};
    };
    return measure_beside_products(both, 2 * round_trips_per_trial * working_set);
  }

  status measure_experts() {
    TOWPATH_TRY(model,
                detail::experts::hosted_model::open({.kernel = "cuda"}, random_checkpoint(qwen)));
    TOWPATH_TRY(weights, model.load(*model.choose({})));
    detail::experts::engine engine{model.source->shape(), model.kernel, 1};
    byte_buffer scratch;
    const auto decode = [&, seed = std::uint64_t{0}]() mutable {
      std::vector<detail::experts::random_batch> batches;
      while (batches.size() < decodes_per_trial)
        batches.emplace_back(model.identity, 1, top_k, dtype::bf16, ++seed);
      return time_each(batches.size(), [&, next = batches.begin()]() mutable {
        return forward_locally(engine, weights, next++->views, scratch);
      });
    };
    const auto bytes = top_k * model.source->shape().bytes();
    // A copy reads and writes each byte.
    const auto read = [&]() -> result<double> {
      TOWPATH_TRY(seconds,
                  time_each(1, [this] { return copy(destination_, source_, working_set); }));
      return seconds * static_cast<double>(bytes) / (2 * working_set);
    };
    TOWPATH_TRY(times, compare("experts.decode.cuda", decode, read));
    rows.push_back(times.as_bandwidth("experts.decode.cuda", "device memory bandwidth", bytes));
    return {};
  }

  bench_rows rows;

private:
  status copy(const gpu::memory& to, const gpu::memory& from, std::size_t bytes) const {
    TOWPATH_CHECK(queue_->copy(to.start, from.start, bytes));
    // A baseline spins to its end, since a wait that slept would add its waking to the time.
    TOWPATH_TRY(end, queue_->record());
    for (;;) {
      TOWPATH_TRY(reached, end->reached());
      if (reached)
        return {};
    }
  }

  status measure_beside_products(const std::function<status()>& transfers, std::uint64_t bytes) {
    auto& hardware = way_->hardware();
    TOWPATH_TRY(out, hardware.allocate(sizeof(float) * prefill.rows * prefill.outputs));
    auto product = prefill;
    product.weights = source_.start;
    product.in = source_.start + working_set / 2;
    product.out = out.start;
    TOWPATH_TRY(measured, measure_interference(hardware, product, transfers, bytes));
    rows.insert(rows.end(), measured.begin(), measured.end());
    return {};
  }

  std::span<std::uint64_t> pinned_words(std::uint64_t bytes) const {
    return {reinterpret_cast<std::uint64_t*>(gpu::pointer_to(pinned_.start)), bytes / 8};
  }

  static result<kv_tensors> pages_in(const gpu::memory& memory) {
    std::vector<tensor_view> views;
    views.reserve(layers);
    for (std::int64_t layer = 0; layer < layers; ++layer)
      views.push_back(
          tensor_view::contiguous(gpu::pointer_to(memory.start + layer * (working_set / layers)),
                                  dtype::bf16, {2, pages, 16, 8, 128}, first_gpu));
    TOWPATH_TRY(tensors, kv_tensors::paged(views, paged_layout::kv_page_token_head));
    std::vector<std::int64_t> order(pages);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, std::mt19937_64{1});
    return tensors.at_pages(std::move(order));
  }

  status add_row(const std::string& name, const std::function<status()>& work, std::uint64_t bytes,
                 const char* baseline, const gpu::memory& to, const gpu::memory& from) {
    TOWPATH_TRY(times, compare(
                           name, [&] { return time_each(1, work); },
                           [&] { return time_each(1, [&] { return copy(to, from, bytes); }); }));
    rows.push_back(times.as_bandwidth(name, baseline, bytes));
    return {};
  }

  /// Whether `work` leaves the source's bytes in a destination that was zeroed.
  status verify(const std::function<status()>& work, std::uint64_t bytes) const {
    std::ranges::fill(pinned_words(bytes), 0);
    TOWPATH_CHECK(copy(destination_, pinned_, bytes));
    TOWPATH_CHECK(work());
    TOWPATH_CHECK(copy(pinned_, destination_, bytes));
    if (!pattern{0}.matches(pinned_words(bytes)))
      return fail(errc::internal, "{} delivered the wrong bytes", rows.back().name);
    return {};
  }

  std::shared_ptr<gpu::port> way_;
  std::unique_ptr<gpu::stream> queue_;
  gpu::memory source_;
  gpu::memory destination_;
  gpu::memory pinned_;
};

/// Names the rows if they cannot run.
bool is_skipped(gpu::library needed, std::initializer_list<const char*> names) {
  const auto reason = gpu::probe_for(needed)();
  for (const auto* name : names)
    if (reason)
      log(log_level::warning, "skipped {}: {}", name, *reason);
  return reason.has_value();
}

} // namespace

result<bench_rows> measure_gpu(const bench_options&) {
  set_log_level(log_level::warning);
  backends();
  const scratch_folder credentials;
  const relay_options options{.device = first_gpu, .credentials = credentials.path()};
  // A process that has started CUDA cannot fork a child that uses it.
  const auto sender = relay_sender::start(options);
  if (is_skipped(gpu::library::driver,
                 {"relay.cuda", "relay.cuda.64m", "kv.store.cuda", "kv.load.cuda",
                  "kv.cuda.interference", "kv.cuda.busy", "experts.decode.cuda"}))
    return bench_rows{};
  TOWPATH_CHECK(sender);
  gpu_bench bench;
  TOWPATH_CHECK(bench.start());
  TOWPATH_CHECK(bench.measure_relay(**sender, options));
  const bool multiplies = !is_skipped(
      gpu::library::cublas, {"kv.cuda.interference", "kv.cuda.busy", "experts.decode.cuda"});
  TOWPATH_CHECK(bench.measure_kv(multiplies));
  if (multiplies)
    TOWPATH_CHECK(bench.measure_experts());
  return bench.rows;
}

} // namespace towpath::cli
