#pragma once

#include <towpath/actors/liveness.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/messages/credit.hpp>

#include <algorithm>
#include <map>
#include <vector>

namespace towpath {

/// Who holds which lease, how much more each holder may have, and what becomes of the leases of
/// one that hangs or dies. Its owner decides what an `Asset` is and where it comes from, and frees
/// the asset of every lease that the ledger hands back.
template <class Asset>
class lease_ledger {
public:
  struct lease {
    Asset asset;
    /// What it counts against its holder's limit.
    std::uint64_t charge = 0;
    /// How many indivisible things it has, such as blocks.
    std::size_t items = 1;
    when_hung if_hung = when_hung::quarantine;
    bool quarantined = false;
  };

  /// A holder's leases, and their sums.
  struct account {
    std::map<lease_id, lease> leases;
    std::uint64_t charged = 0;
    std::uint64_t quarantined = 0;
    std::size_t items = 0;
  };

  /// What has just happened to the leases of a holder that hangs.
  struct hang {
    holder_id holder{};
    std::vector<lease> revoked;
    /// These stay in the account, since the holder may still write to them.
    std::vector<const lease*> quarantined;
  };

  lease_ledger(std::uint64_t holder_limit, duration lease_timeout)
      : holder_limit_(holder_limit), liveness_(lease_timeout) {}

  /// The holder's account, which lasts until `close`.
  const account& open(holder_id holder) { return accounts_[holder]; }

  /// The holder is dead. Returns all that it held.
  [[nodiscard]] std::vector<lease> close(holder_id holder) {
    std::vector<lease> revoked;
    if (const auto gone = accounts_.extract(holder))
      for (auto& [id, each] : gone.mapped().leases)
        revoked.push_back(std::move(each));
    liveness_.forget(holder);
    return revoked;
  }

  const std::map<holder_id, account>& accounts() const { return accounts_; }

  /// How much more a holder that has been `charged` may take, in items of `item_size`. The first
  /// item is always allowed, or one that is larger than the limit could never be had.
  std::uint64_t allowance(std::uint64_t charged, std::uint64_t item_size) const {
    return charged == 0 ? std::max(holder_limit_, item_size)
                        : holder_limit_ - std::min(holder_limit_, charged);
  }

  void grant(holder_id holder, lease_id id, lease granted, time_point now) {
    auto& held = accounts_[holder];
    held.charged += granted.charge;
    held.quarantined += granted.quarantined ? granted.charge : 0;
    held.items += granted.items;
    held.leases.emplace(id, std::move(granted));
    liveness_.watch(holder, now);
  }

  /// Null if the holder has no such lease.
  const lease* find(holder_id holder, lease_id id) const {
    const auto held = accounts_.find(holder);
    if (held == accounts_.end())
      return nullptr;
    const auto found = held->second.leases.find(id);
    return found == held->second.leases.end() ? nullptr : &found->second;
  }

  /// Returns nothing if the holder has no such lease.
  [[nodiscard]] std::optional<lease> release(holder_id holder, lease_id id) {
    const auto found = accounts_.find(holder);
    if (found == accounts_.end())
      return std::nullopt;
    auto& held = found->second;
    const auto ended = held.leases.extract(id);
    if (ended.empty())
      return std::nullopt;
    held.charged -= ended.mapped().charge;
    held.quarantined -= ended.mapped().quarantined ? ended.mapped().charge : 0;
    held.items -= ended.mapped().items;
    if (held.leases.empty())
      liveness_.forget(holder);
    return std::move(ended.mapped());
  }

  /// The holder is alive. What is in quarantine stays there.
  void heard_from(holder_id holder) { liveness_.heard_from(holder); }

  /// Makes the holder's quarantined leases ordinary ones again, for an owner that has left their
  /// assets as they were.
  void lift_quarantine(holder_id holder, time_point now) {
    const auto found = accounts_.find(holder);
    if (found == accounts_.end() || std::exchange(found->second.quarantined, 0) == 0)
      return;
    for (auto& [id, each] : found->second.leases)
      each.quarantined = false;
    liveness_.watch(holder, now);
  }

  /// Revokes or quarantines each lease of the holders that have just become hung.
  [[nodiscard]] std::vector<hang> advance(time_point now) {
    std::vector<hang> hangs;
    for (const auto holder : liveness_.advance(now)) {
      auto& found = hangs.emplace_back(hang{holder});
      auto& held = accounts_.at(holder);
      for (auto next = held.leases.begin(); next != held.leases.end();) {
        auto& [id, each] = *next++;
        if (each.if_hung == when_hung::revoke) {
          found.revoked.push_back(*release(holder, id));
        } else if (!std::exchange(each.quarantined, true)) {
          held.quarantined += each.charge;
          found.quarantined.push_back(&each);
        }
      }
    }
    return hangs;
  }

  time_point next_wakeup() const { return liveness_.next_check(); }
  duration heartbeat_interval() const { return liveness_.heartbeat_interval(); }

  /// Recounts every account, and describes the first inconsistency.
  status audit() const {
    for (const auto& [holder, held] : accounts_) {
      account sums;
      std::size_t charged_items = 0;
      for (const auto& [id, each] : held.leases) {
        sums.charged += each.charge;
        sums.quarantined += each.quarantined ? each.charge : 0;
        sums.items += each.items;
        charged_items += each.charge != 0 ? each.items : 0;
      }
      if (sums.charged != held.charged || sums.quarantined != held.quarantined ||
          sums.items != held.items)
        return fail(errc::internal, "a holder's account is not the sum of its leases");
      if (held.charged > holder_limit_ && charged_items > 1)
        return fail(errc::internal, "a holder has {}, over its limit", held.charged);
    }
    return {};
  }

private:
  std::uint64_t holder_limit_;
  liveness liveness_;
  std::map<holder_id, account> accounts_;
};

} // namespace towpath
