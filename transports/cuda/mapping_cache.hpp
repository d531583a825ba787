#pragma once

#include <towpath/core/gpu/device.hpp>
#include <towpath/core/os/timer_thread.hpp>
#include <towpath/transports/cuda/notices.hpp>

#include <map>
#include <set>

namespace towpath::cuda {

/// The allocations of senders that are open here, each until its loan is recalled or its channel
/// closes. Closing can wait for the GPU, so it has a thread of its own. Thread-safe.
class mapping_cache {
public:
  explicit mapping_cache(std::shared_ptr<transport> channels);

  /// For a channel that we have dialed.
  void on_opened(channel_id channel);

  /// The loan is returned only once what this gives has been dropped. Fails with `stale_handle`
  /// after its recall, since the sender may have freed the memory.
  result<gpu::memory> open(channel_id channel, loan_number number, gpu::device& into,
                           const std::vector<std::byte>& handle);

  status on_recall(channel_id channel, loan_number number);
  void on_closed(channel_id channel);

  /// Closes everything now.
  void shut();

private:
  struct loan;

  struct lender {
    /// The sender takes the end of the channel for the return of all its loans.
    std::shared_ptr<void> link;
    std::map<loan_number, std::shared_ptr<loan>> loans;
    /// Every loan up to this one has been recalled, except for those in `passed_over`.
    loan_number highest_recalled = 0;
    std::set<loan_number> passed_over;
  };

  std::shared_ptr<loan> loan_of(channel_id channel, lender& from, loan_number number);
  void close_later(std::shared_ptr<loan> ended);

  std::shared_ptr<transport> channels_;
  std::mutex mutex_;
  std::map<channel_id, lender> lenders_;
  std::vector<std::shared_ptr<loan>> closing_;
  /// Last, so that it stops first.
  timer_thread closer_;
};

} // namespace towpath::cuda
