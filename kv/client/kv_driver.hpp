#pragma once

#include <towpath/control/dialer.hpp>
#include <towpath/kv/client/cluster_session.hpp>
#include <towpath/kv/kv_connection.hpp>
#include <towpath/kv/kv_pools.hpp>

#include <condition_variable>

namespace towpath {

struct kv_client_settings {
  kv::block_geometry geometry;
  std::vector<std::string> addresses;
  client_environment world;
  duration connect_timeout = std::chrono::seconds{10};
};

/// What a worker has beyond a client.
struct kv_worker_parts {
  kv_pools pools;
  /// Nothing for a lone rank.
  std::optional<kv_call> join;
};

/// Carries out what a `cluster_session` decides, for `kv_cache` and for the KV actors alike.
/// Thread-safe. A blocking call does its own polling and copying, so it waits for no other thread.
/// Executors serve the asynchronous ones, but a thread that waits for such a call polls too, and
/// makes the short copies that no executor has begun.
class kv_driver final : public std::enable_shared_from_this<kv_driver> {
public:
  /// One operation. All but `needs_caller` and `done` is guarded by the driver's mutex.
  struct pending {
    kv::operation_id id{};
    bool caller_copies = false;
    std::atomic<bool> needs_caller{false};
    std::atomic<bool> done{false};
    std::condition_variable changed;
    unsigned waiters = 0;
    /// A copy for the first thread that takes it.
    std::function<void()> transfer;
    std::vector<std::function<void()>> callbacks;
    /// Fixed once `done`.
    result<kv_outcome> outcome;
  };

  /// `wake_by` asks for a call of `advance`, at that time or earlier. It must not block.
  kv_driver(kv_client_settings settings, std::function<void(time_point)> wake_by);

  /// Starts to connect, unless a call has done so.
  void connect();
  /// Blocks until the first connection has heard from its node, or has failed.
  status wait_until_connected();
  void advance();

  /// Ends all operations soon, and fails all later ones.
  void shut(const error& reason);
  /// Also waits for that, and stops the threads. It must be called.
  void close();

  /// With `caller_copies`, the operation makes progress only inside `wait`.
  std::shared_ptr<pending> submit(kv_call call, bool caller_copies);

  /// Returns whether it has ended.
  bool wait(pending& work, time_point until = never);
  void cancel(const pending& work);
  void on_done(pending& work, std::function<void()> callback);
  status release(lease_id lease);
  bool holds(lease_id lease);
  std::uint64_t round_trips();
  std::optional<kv_connection> home();

private:
  using guard = std::unique_lock<std::mutex>;
  class attempt_events;

  struct connection {
    dialer::dial_id dial{};
    /// Null until the channel has opened.
    std::shared_ptr<transport> path;
    channel_id channel{};
    std::string transport_name;

    bool is_shared_memory() const { return transport_name == "shm"; }
  };

  /// Carries out the session's effects. Unlocks, since callbacks run last.
  void settle(guard lock);
  /// Returns what is left to do once the mutex is unlocked, if anything.
  std::function<void()> dispatch(const kv::cluster_session::transfer_order& order);
  /// Makes the copy of `work`, unless another thread has taken it. Unlocks.
  static void take_transfer(pending& work, guard lock);
  void on_transferred(kv::link_id link, kv::operation_id part, result<transfer_report> report);

  std::function<time_point()> clock_;
  std::function<void(time_point)> wake_by_;
  std::shared_ptr<dialer> dialer_;
  std::mutex mutex_;
  kv::cluster_session session_;
  std::map<kv::link_id, connection> connections_;
  std::map<kv::operation_id, std::shared_ptr<pending>> pending_;
  std::shared_ptr<executor> copier_;
  /// For a transport whose transfers block while they wait for the network.
  std::shared_ptr<executor> fetcher_;
  /// Whether a thread waits for `state_changed_`.
  bool is_awaited_ = false;
  std::condition_variable state_changed_;
  time_point timer_due_ = never;
};

} // namespace towpath
