#pragma once

#include <towpath/core/gpu/device.hpp>
#include <towpath/core/os/timer_thread.hpp>
#include <towpath/transports/cuda/notices.hpp>

#include <map>

namespace towpath::cuda {

/// Who keeps an exposed tensor allocated.
struct tensor_owner {
  /// May be null.
  std::shared_ptr<void> keep_alive;
  /// How much that keeps allocated.
  std::uint64_t bytes = 0;
  /// Is called if the caller has to keep the tensor itself, for lack of a `keep_alive` or because
  /// too many wait for the peer. It does so until what this returns is dropped, on any thread.
  std::function<std::shared_ptr<void>()> wait;
};

/// The allocations that a sender has lent. A loan that nobody reads is recalled after `idle_time`,
/// or sooner if such loans, besides the newest, keep more than `idle_bytes`. Thread-safe.
class loan_table : public std::enable_shared_from_this<loan_table> {
public:
  loan_table(std::shared_ptr<transport> channels, duration idle_time, std::uint64_t idle_bytes);

  /// Fills in the number of a loan of `allocation`, and a hold that keeps it from being recalled.
  /// Fails with `not_implemented` if the peer would never say that it has closed the memory.
  status lend(channel_id channel, const gpu::shared_allocation& allocation, exposure& exposed);

  void on_hello(channel_id channel);
  void on_returned(channel_id channel, loan_number number);
  void on_closed(channel_id channel);

  /// Closes the channels that have loans, and gives their peers a moment to let go.
  void shut();

  /// Keeps a tensor allocated for as long as the peer may have it open. It does nothing for an
  /// exposure that is no loan.
  static void keep_while_open(const exposure& exposed, const tensor_owner& owner);

private:
  struct loan {
    std::vector<std::byte> handle;
    std::uint64_t allocation_bytes = 0;
    std::uint64_t kept_bytes = 0;
    std::size_t readers = 0;
    time_point idle_since;
    /// Any one tensor keeps its whole allocation from being freed, so the newest is enough.
    std::shared_ptr<void> keep_alive;
    std::vector<std::shared_ptr<void>> waiters;
    /// It takes no more readers, so that its waiters need not wait for later puts.
    bool sealed = false;
    bool recalled = false;
  };

  struct borrower {
    loan_number last = 0;
    std::map<loan_number, loan> loans;
  };

  /// The deleter of an exposure's hold, by whose type `keep_while_open` knows a loan.
  struct reader {
    std::weak_ptr<loan_table> table;
    channel_id channel;
    loan_number number;

    void operator()(void* /*unused*/) const;
  };

  loan* find(const reader& reading);
  void keep(const reader& reading, const tensor_owner& owner);
  void end_reading(const reader& reading);
  void recall(channel_id channel, loan_number number, loan& lent);
  void recall_idle_loans();

  std::shared_ptr<transport> channels_;
  duration idle_time_;
  std::uint64_t idle_bytes_;
  /// Owners and waiters are never dropped under it, since they run their users' code.
  std::mutex mutex_;
  std::condition_variable closed_;
  std::map<channel_id, borrower> borrowers_;
  /// Last, so that it stops first.
  timer_thread timer_;
};

} // namespace towpath::cuda
