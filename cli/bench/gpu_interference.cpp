#include <towpath/cli/bench/gpu_interference.hpp>

#include <towpath/core/fail.hpp>

#include <deque>
#include <future>

namespace towpath::cli {
namespace {

// With these queued ahead, the GPU never waits for the CPU.
constexpr std::size_t products_per_step = 4;
constexpr std::size_t steps_queued = 3;
constexpr std::size_t steps_alone = 64;

struct loop_times {
  double product_seconds = 0;
  double transfer_seconds = 0;
};

class product_loop {
public:
  product_loop(gpu::stream& queue, const gpu::matrix_product& product)
      : queue_(queue), product_(product) {}
  product_loop(const product_loop&) = delete;
  product_loop& operator=(const product_loop&) = delete;
  ~product_loop() { static_cast<void>(queue_.drain()); }

  /// The seconds for a product, in a loop that lasts as long as `transfers` do, if there are any.
  result<loop_times> run(const std::function<status()>& transfers) {
    TOWPATH_CHECK(step());
    const auto start = steady_clock::now();
    auto moved = transfers ? std::async(std::launch::async, time_each, 1, transfers)
                           : std::future<result<double>>{};
    std::size_t steps = 0;
    do {
      TOWPATH_CHECK(step());
      ++steps;
    } while (transfers ? moved.wait_for(duration{}) != std::future_status::ready
                       : steps < steps_alone);
    const std::chrono::duration<double> elapsed = steady_clock::now() - start;
    TOWPATH_TRY(transfer_seconds, transfers ? moved.get() : 0.0);
    return loop_times{elapsed.count() / static_cast<double>(steps * products_per_step),
                      transfer_seconds};
  }

private:
  /// Fills the queue, and waits for its oldest step.
  status step() {
    while (ends_.size() < steps_queued) {
      for (std::size_t added = 0; added < products_per_step; ++added)
        TOWPATH_CHECK(queue_.multiply(product_));
      TOWPATH_TRY(end, queue_.record());
      ends_.push_back(end);
    }
    TOWPATH_CHECK(ends_.front()->wait());
    ends_.pop_front();
    return {};
  }

  gpu::stream& queue_;
  gpu::matrix_product product_;
  std::deque<std::shared_ptr<gpu::event>> ends_;
};

} // namespace

result<bench_rows> measure_interference(gpu::device& hardware, const gpu::matrix_product& product,
                                        const std::function<status()>& transfers,
                                        std::uint64_t bytes) {
  // PyTorch's streams have this priority.
  TOWPATH_TRY(queue, hardware.make_stream(gpu::priority::low));
  const auto loop = [&](const std::function<status()>& beside, double loop_times::*which) -> trial {
    return [&, beside, which]() -> result<double> {
      TOWPATH_TRY(times, product_loop(*queue, product).run(beside));
      return times.*which;
    };
  };
  TOWPATH_TRY(engine, compare("kv.cuda.interference", loop(transfers, &loop_times::product_seconds),
                              loop({}, &loop_times::product_seconds)));
  // Transfers that hardly moved would leave the loop its speed too.
  TOWPATH_TRY(moving, compare("kv.cuda.busy", loop(transfers, &loop_times::transfer_seconds),
                              [&] { return time_each(1, transfers); }));
  const double teraflops = 2e-12 * product.rows * product.inputs * product.outputs;
  return bench_rows{{"kv.cuda.interference", teraflops / engine.seconds, "TFLOP/s",
                     "the same products alone", teraflops / engine.baseline_seconds, engine.ratio},
                    moving.as_bandwidth("kv.cuda.busy", "the same on an idle GPU", bytes)};
}

} // namespace towpath::cli
