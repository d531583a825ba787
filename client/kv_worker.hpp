#pragma once

#include <towpath/client/kv_cache.hpp>
#include <towpath/kv/kv_pools.hpp>

namespace towpath {

struct kv_worker_options {
  /// Shared by the ranks of one engine, and by no other engine on the node. Empty means the model's
  /// name, or no group for a lone rank.
  std::string group;
  /// If false, `start` returns at once, and the group forms in the background.
  bool wait_for_group = true;
  duration group_timeout = std::chrono::minutes{2};
};

/// A transfer in flight. It ends exactly once, by its deadline, and then touches no tensor.
/// Destroying it cancels it and waits.
class [[nodiscard]] kv_transfer {
public:
  /// Blocks until it has ended. Returns how many leading blocks the destination now has.
  result<std::size_t> wait() { return whole_.wait(); }

  /// Internal. As for an `operation`.
  bool wait_for(duration time) { return whole_.wait_for(time); }

  bool done() const { return whole_.done(); }
  void cancel() { whole_.cancel(); }

  /// As for an `operation`.
  void on_done(std::function<void()> callback) { whole_.on_done(std::move(callback)); }

  /// How many layers it moves, which are those of one group.
  std::size_t layers() const;

  /// How many leading layers of all the blocks have been copied. Compute can start on those, but
  /// checksums cover all layers, so only the count from `wait` says which blocks were right.
  std::size_t layers_done();

  /// Blocks until `layer` has been copied, or the transfer has failed.
  status wait_for_layer(std::size_t layer);

  /// Has `callback` run once `layer` has been copied or the transfer has ended, as for `on_done`.
  void on_layer(std::size_t layer, std::function<void()> callback);

private:
  friend class kv_worker;
  class progress;

  kv_transfer(std::shared_ptr<progress> layers, operation<std::size_t> whole)
      : progress_(std::move(layers)), whole_(std::move(whole)) {}

  std::shared_ptr<progress> progress_;
  operation<std::size_t> whole_;
};

/// One rank of an engine: its registered tensors, and the transfers between them and a node's
/// tiers. Thread-safe. Destroying it ends its transfers, and then lets go of the tensors.
class kv_worker {
public:
  /// Registers `pools` for the model and rank of `cache`, and joins the group.
  static result<kv_worker> start(kv_cache cache, std::vector<kv_pool> pools,
                                 const kv_worker_options& options = {});

  kv_worker(kv_worker&&) noexcept = default;

  /// Ends once every rank of the group has joined and acknowledged. Transfers need not wait for it.
  operation<std::size_t>& startup() { return *startup_; }

  /// For keys, lookups and flushes.
  kv_cache& cache() { return cache_; }

  kv_transfer transfer(const kv_transfer_order& order);

private:
  kv_worker(kv_pools pools, kv_cache cache) : pools_(std::move(pools)), cache_(std::move(cache)) {}

  // Destroyed from the bottom up, so the tensors outlive all transfers.
  kv_pools pools_;
  kv_cache cache_;
  std::optional<operation<std::size_t>> startup_;
};

} // namespace towpath
