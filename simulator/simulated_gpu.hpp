#pragma once

#include <towpath/core/gpu/device.hpp>
#include <towpath/core/tensor_view.hpp>

#include <functional>

namespace towpath::simulator {

/// Stands in for a machine's GPUs, and is as unhelpful as CUDA may be. Work runs only while
/// somebody waits or asks, and then from any stream, in an order that the seed picks. The CPU
/// cannot follow a GPU's address, and a GPU that touches memory that is not pinned fails.
/// Thread-safe.
class simulated_gpus final : public gpu::platform {
public:
  struct traits {
    /// The chance that a call fails, and that queued work does.
    double error = 0;
    int compute_capability = 90;
    bool can_pin = true;
    bool can_share = true;
    bool can_connect = true;
    bool can_read_files = true;
    bool can_allocate = true;
  };

  struct counters {
    /// What has yet to run, on all streams.
    std::size_t queued = 0;
    std::size_t launches = 0;
    std::size_t products = 0;
    std::size_t shares_opened = 0;
    std::size_t shares_closed = 0;
    std::size_t sends = 0;
    std::size_t aborts = 0;
    /// By `direct_file`, to and from a GPU's memory.
    std::size_t direct_bytes = 0;
    /// Those of them that were in no registered buffer.
    std::size_t unregistered_bytes = 0;
    std::size_t files_opened = 0;
    std::size_t file_buffers = 0;
    std::size_t high_priority_launches = 0;
    /// Of any one launch.
    std::size_t max_blocks = 0;
    /// Across the bus, by the copy engine.
    std::size_t copies = 0;
    std::size_t copied_bytes = 0;
    /// Across the bus, by kernels.
    std::size_t kernel_bus_bytes = 0;
    /// How often a kernel or a copy across the bus ran while one of the other kind was free to.
    std::size_t overlaps = 0;
    /// The calls of `pin` that have begun, and what is pinned by them now.
    std::size_t pins = 0;
    std::size_t pinned_bytes = 0;
  };

  explicit simulated_gpus(std::uint64_t seed);

  status check(gpu::library) override { return {}; }

  /// There are two.
  result<std::shared_ptr<gpu::device>> open(int index) override;

  void set(const traits& wanted);
  counters count() const;

  /// While a stream is held, none of its work runs. With zero, that goes for sends.
  void hold(std::uintptr_t stream, bool held);

  /// While this is set, `pin` does not return.
  void hold_pins(bool held);

  /// Queues any work, which says whether it could run. It runs under the double's lock.
  status enqueue(std::uintptr_t stream, std::function<bool()> work);

  /// The same bytes, as a GPU's own.
  static gpu::address on_gpu(const void* memory);
  static tensor_view on_gpu(tensor_view tensor);

  struct world;

private:
  std::shared_ptr<world> world_;
};

} // namespace towpath::simulator
