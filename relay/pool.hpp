#pragma once

#include <towpath/actors/credit_ledger.hpp>
#include <towpath/transports/arena.hpp>

namespace towpath::detail::relay {

/// A range of the pool, which returns when its last owner drops it.
using pool_share = std::shared_ptr<const range>;

/// A relay's arena, lent out in bytes and in order of arrival.
class pool {
public:
  /// It has the first `capacity` bytes, a multiple of `pool_alignment`.
  pool(std::shared_ptr<arena> memory, std::uint64_t capacity);

  const std::shared_ptr<arena>& memory() const { return memory_; }
  std::uint64_t capacity() const { return capacity_; }

  /// `then` runs in a later `settle`, unless the request is cancelled first.
  void acquire(std::uint64_t tag, std::uint64_t size, std::function<void(pool_share)> then);
  void cancel(std::uint64_t tag);

  /// Takes back what was dropped, and serves those who wait.
  void settle();

  std::uint64_t used() const { return ledger_.stats().used; }
  bool has_waiters() const { return !waiting_.empty(); }
  status audit() const { return ledger_.audit(); }

private:
  std::shared_ptr<arena> memory_;
  std::uint64_t capacity_;
  credit_ledger ledger_;
  std::map<lease_id, std::uint64_t> tags_;
  std::map<std::uint64_t, std::function<void(pool_share)>> waiting_;
  std::shared_ptr<std::vector<lease_id>> dropped_ = std::make_shared<std::vector<lease_id>>();
};

} // namespace towpath::detail::relay
