#pragma once

#include <towpath/client/kv_cache.hpp>
#include <towpath/client/node_dialer.hpp>
#include <towpath/core/executor.hpp>
#include <towpath/kv/client/cluster_session.hpp>

#include <condition_variable>
#include <thread>

namespace towpath {

/// Runs a pooled session on real transports. A blocking call does its own polling and copying, so
/// it waits for no other thread; background threads serve the asynchronous ones.
class kv_driver final : public std::enable_shared_from_this<kv_driver> {
public:
  /// One operation. All but `needs_caller` and `done` is guarded by the driver's mutex.
  struct pending {
    kv::operation_id id{};
    bool caller_copies = false;
    std::atomic<bool> needs_caller{false};
    std::atomic<bool> done{false};
    std::condition_variable changed;
    std::function<void()> transfer;
    std::vector<std::function<void()>> callbacks;
    /// Fixed once `done`.
    result<kv_outcome> outcome;
  };

  kv_driver(const kv::block_geometry& geometry, std::vector<std::string> addresses,
            node_dialer dialer);

  /// Connects to the first address that answers within `timeout`.
  status open(duration timeout);

  /// Ends all operations and stops the threads. It must be called, after a failed `open` too.
  void close();

  /// With `caller_copies`, the operation makes progress only inside `wait`.
  std::shared_ptr<pending> submit(kv_call call, bool caller_copies);

  void wait(pending& work);
  void cancel(const pending& work);
  void on_done(pending& work, std::function<void()> callback);
  status release(lease_id lease);
  std::uint64_t round_trips();
  std::optional<kv_connection> home();

private:
  using guard = std::unique_lock<std::mutex>;
  class link_events;

  struct connection {
    std::shared_ptr<transport> path;
    channel_id channel{};
    std::string transport_name;

    bool is_shared_memory() const { return transport_name == "shm"; }
  };

  void connect(kv::link_id link, const kv::link_target& target, duration timeout);
  status connect_to(kv::link_id link, const std::string& address, incarnation holder,
                    time_point deadline);

  /// Carries out the session's effects. Unlocks, since callbacks run last.
  void settle(guard lock);
  void dispatch(kv::cluster_session::transfer_order order);
  void copy(const connection& over, const kv::cluster_session::transfer_order& order);
  void keep_time();

  node_dialer dialer_;
  std::mutex mutex_;
  kv::cluster_session session_;
  duration connect_timeout_{};
  std::map<kv::link_id, connection> connections_;
  std::map<kv::operation_id, std::shared_ptr<pending>> pending_;
  std::shared_ptr<executor> copier_ = make_thread_executor(2);
  /// For what waits for the network: transfers, and connecting and disconnecting.
  std::shared_ptr<executor> fetcher_ = make_thread_executor(16);
  std::shared_ptr<executor> connector_ = make_thread_executor(16);
  std::atomic<bool> closing_{false};
  std::condition_variable state_changed_;
  time_point timer_due_ = never;
  std::condition_variable timer_changed_;
  std::thread timer_;
};

} // namespace towpath
