#pragma once

#include <towpath/core/gpu/port.hpp>
#include <towpath/simulator/simulated_gpu.hpp>
#include <towpath/simulator/simulation.hpp>

#include <algorithm>

namespace towpath::simulator {

/// A GPU that a scenario's processes share, with faults that the seed picks.
class scenario_gpu {
public:
  explicit scenario_gpu(simulation& run)
      : faults_{.error = run.faults().error / 8,
                .can_pin = run.chance(0.7),
                .can_share = run.chance(0.7)},
        gpus_(run.random(UINT64_MAX)),
        port_(std::make_shared<gpu::port>(*gpus_.open(0), 0, later_in(run))) {}

  const std::shared_ptr<gpu::port>& port() const { return port_; }

  /// A caller's own work, which overwrites a buffer whenever the GPU gets round to it.
  struct late_write {
    std::unique_ptr<gpu::stream> queue;
    std::vector<std::uint8_t> contents;
    gpu::access after;
  };

  /// Moves what `bytes` holds into a write that is queued but has not run. The caller must drain
  /// the queue before it reuses the buffer.
  std::shared_ptr<late_write> write_late(std::vector<std::uint8_t>& bytes) {
    gpus_.set({});
    auto made = std::make_shared<late_write>(late_write{*port_->hardware().make_stream(), bytes});
    std::ranges::fill(bytes, 0xab);
    static_cast<void>(made->queue->copy(simulated_gpus::on_gpu(bytes.data()),
                                        simulated_gpus::on_gpu(made->contents.data()),
                                        bytes.size()));
    made->after = *port_->after(made->queue->handle());
    gpus_.set(faults_);
    return made;
  }

private:
  /// Memory is pinned by events of the simulation, so that the seed decides when.
  static gpu::scheduler later_in(simulation& run) {
    return [&run](duration delay, std::function<void()> job) {
      run.after(delay + run.injected_delay(), std::move(job));
      return true;
    };
  }

  simulated_gpus::traits faults_;
  simulated_gpus gpus_;
  std::shared_ptr<gpu::port> port_;
};

} // namespace towpath::simulator
