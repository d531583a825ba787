#pragma once

#include <towpath/core/executor.hpp>
#include <towpath/kv/client_session.hpp>
#include <towpath/transports/transport.hpp>

#include <condition_variable>
#include <thread>

namespace towpath {

/// Runs a client session on a real transport. A blocking call does its own polling and copying, so
/// it waits for no other thread; background threads serve the asynchronous ones.
class kv_driver final : public transport_events, public std::enable_shared_from_this<kv_driver> {
public:
  /// One operation. All but `needs_caller` and `done` is guarded by the driver's mutex.
  struct pending {
    kv::operation_id id{};
    bool caller_copies = false;
    std::atomic<bool> needs_caller{false};
    std::atomic<bool> done{false};
    std::condition_variable changed;
    std::optional<kv::client_session::transfer_order> transfer;
    std::vector<std::function<void()>> callbacks;
    /// Fixed once `done`.
    result<kv_outcome> outcome;
  };

  /// `node` names the peer in errors.
  kv_driver(kv::block_geometry geometry, std::shared_ptr<transport> path, std::string node);

  status open(const channel_ticket& ticket, time_point deadline);

  /// Ends all operations and stops the threads. It must be called, after a failed `open` too.
  void close();

  /// With `caller_copies`, the operation makes progress only inside `wait`.
  std::shared_ptr<pending> submit(const kv_call& call, bool caller_copies);

  void wait(pending& work);
  void cancel(const pending& work);
  void on_done(pending& work, std::function<void()> callback);
  status release(lease_id lease);
  std::uint64_t round_trips();

  void on_opened(channel_id channel) override;
  void on_frame(channel_id channel, frame content) override;
  void on_closed(channel_id channel, const error& reason) override;

private:
  using guard = std::unique_lock<std::mutex>;

  /// Carries out the session's effects. Unlocks, since callbacks run last.
  void settle(guard lock);
  void dispatch(kv::client_session::transfer_order order);
  void copy(const kv::client_session::transfer_order& order);
  void keep_time();

  std::shared_ptr<transport> path_;
  std::string node_;
  std::mutex mutex_;
  kv::client_session session_;
  channel_id channel_{};
  std::optional<status> opened_;
  std::map<kv::operation_id, std::shared_ptr<pending>> pending_;
  std::shared_ptr<executor> copier_ = make_thread_executor(2);
  bool closing_ = false;
  std::condition_variable state_changed_;
  time_point timer_due_ = never;
  std::condition_variable timer_changed_;
  std::thread timer_;
};

} // namespace towpath
