#include <towpath/actors/credit_ledger.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>

namespace towpath {
namespace {

credit_pool_config normalised(credit_pool_config config) {
  if (config.kind == credit_kind::ids)
    config.unit = 1;
  config.capacity -= config.capacity % config.unit;
  if (config.holder_limit == 0 || config.holder_limit > config.capacity)
    config.holder_limit = config.capacity;
  return config;
}

} // namespace

status credit_ledger::check(const credit_pool_config& config) {
  const auto unit = config.kind == credit_kind::ids ? 1 : config.unit;
  if (unit == 0 || config.capacity < unit)
    return fail(errc::invalid_argument,
                "a credit pool with capacity {} and unit {} holds no credit", config.capacity,
                unit);
  if (config.lease_timeout < std::chrono::milliseconds{1} ||
      config.lease_timeout > std::chrono::hours{24})
    return fail(errc::invalid_argument, "a credit pool's lease timeout must be from 1 ms to a day");
  return {};
}

credit_ledger::credit_ledger(const credit_pool_config& config)
    : config_(normalised(config)), space_(config_.capacity), liveness_(config.lease_timeout) {}

result<std::uint64_t> credit_ledger::size_for(std::uint64_t asked) const {
  if (config_.kind == credit_kind::ids)
    return 1;
  const auto most = config_.kind == credit_kind::slots
                        ? std::min(config_.unit, config_.holder_limit)
                        : config_.holder_limit;
  const auto units = divide_up(std::max<std::uint64_t>(asked, 1), config_.unit);
  if (units > most / config_.unit)
    return fail(errc::invalid_argument, "a credit of {} can never fit; the pool grants at most {}",
                format_size(asked), format_size(most - most % config_.unit));
  return units * config_.unit;
}

lease_id credit_ledger::acquire(const request& wanted, time_point now) {
  const lease_id lease{++last_lease_};
  renew(wanted.holder, now);
  const auto size = size_for(wanted.size);
  if (!size) {
    decisions_.push_back({lease, size.error()});
    return lease;
  }
  queue_.emplace(lease, wanted).first->second.size = *size;
  deadlines_.emplace(wanted.deadline, lease);
  serve_queue(now);
  if (queue_.size() > config_.queue_limit && queue_.contains(lease))
    decide(lease,
           fail(errc::overloaded, "{} requests already wait for credits", config_.queue_limit));
  return lease;
}

status credit_ledger::release(holder_id holder, lease_id lease, time_point now) {
  renew(holder, now);
  const auto owner = accounts_.find(holder);
  if (owner == accounts_.end() || !owner->second.loans.contains(lease))
    return fail(errc::stale_handle,
                "credit {} is not held by its releaser: it was released before, or revoked",
                static_cast<std::uint64_t>(lease));
  auto& held = owner->second;
  const auto space = held.loans.extract(lease).mapped().space;
  space_.release(space);
  held.used -= space.size;
  if (held.loans.empty()) {
    accounts_.erase(owner);
    liveness_.forget(holder);
  }
  serve_queue(now);
  return {};
}

void credit_ledger::cancel(holder_id holder, std::uint64_t tag, time_point now) {
  renew(holder, now);
  end_requests(holder, tag, fail(errc::cancelled, "the request for a credit was cancelled"));
  serve_queue(now);
}

void credit_ledger::renew(holder_id holder, time_point now) {
  if (const auto found = accounts_.find(holder); found != accounts_.end()) {
    found->second.hung = false;
    liveness_.watch(holder, now);
    liveness_.heard_from(holder);
  }
}

void credit_ledger::revoke(holder_id holder, time_point now) {
  end_requests(holder, std::nullopt, fail(errc::peer_lost, "the requester of the credit is gone"));
  take_back(holder, [](const loan&) { return true; });
  serve_queue(now);
}

void credit_ledger::advance(time_point now) {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now)
    decide(deadlines_.begin()->second,
           fail(errc::timeout, "no credit became free in time; {} of the pool's {} are in use",
                config_.capacity - space_.free_bytes(), config_.capacity));
  for (const auto holder : liveness_.advance(now)) {
    accounts_.at(holder).hung = true;
    take_back(holder, [](const loan& lent) { return lent.if_hung == when_hung::revoke; });
  }
  serve_queue(now);
}

time_point credit_ledger::next_wakeup() const {
  return std::min(liveness_.next_check(), deadlines_.empty() ? never : deadlines_.begin()->first);
}

void credit_ledger::serve_queue(time_point now) {
  std::set<holder_id> at_their_limit;
  for (auto next = queue_.begin(); next != queue_.end();) {
    const auto [lease, wanted] = *next++;
    const auto owner = accounts_.find(wanted.holder);
    const auto used = owner == accounts_.end() ? 0 : owner->second.used;
    const bool limited =
        config_.holder_limit < config_.capacity && wanted.size > config_.holder_limit - used;
    if (limited || at_their_limit.contains(wanted.holder)) {
      at_their_limit.insert(wanted.holder);
      continue;
    }
    const auto space = space_.allocate(wanted.size);
    if (!space)
      return;
    auto& held = accounts_[wanted.holder];
    held.loans.emplace(lease, loan{*space, wanted.if_hung});
    held.used += space->size;
    liveness_.watch(wanted.holder, now);
    decide(lease, credit{lease, space->offset, space->size});
  }
}

void credit_ledger::decide(lease_id lease, result<credit> outcome) {
  deadlines_.erase({queue_.extract(lease).mapped().deadline, lease});
  decisions_.push_back({lease, std::move(outcome)});
}

void credit_ledger::end_requests(holder_id holder, std::optional<std::uint64_t> tag,
                                 const error& reason) {
  for (auto next = queue_.begin(); next != queue_.end();) {
    const auto [lease, wanted] = *next++;
    if (wanted.holder == holder && wanted.tag == tag.value_or(wanted.tag))
      decide(lease, reason);
  }
}

template <class Predicate>
void credit_ledger::take_back(holder_id holder, Predicate chosen) {
  const auto owner = accounts_.find(holder);
  if (owner == accounts_.end())
    return;
  auto& held = owner->second;
  std::erase_if(held.loans, [&](const auto& entry) {
    if (!chosen(entry.second))
      return false;
    space_.release(entry.second.space);
    held.used -= entry.second.space.size;
    return true;
  });
  if (held.loans.empty()) {
    accounts_.erase(owner);
    liveness_.forget(holder);
  }
}

credit_pool_stats credit_ledger::stats() const {
  credit_pool_stats totals{.used = config_.capacity - space_.free_bytes(),
                           .waiting = queue_.size()};
  for (const auto& [holder, held] : accounts_) {
    totals.leases += held.loans.size();
    totals.quarantined += held.hung ? held.used : 0;
  }
  return totals;
}

status credit_ledger::audit() const {
  std::map<std::uint64_t, std::uint64_t> ends;
  std::uint64_t lent = 0;
  for (const auto& [holder, held] : accounts_) {
    if (held.used > config_.holder_limit)
      return fail(errc::internal, "a holder has {}, over its limit", held.used);
    for (const auto& [lease, each] : held.loans) {
      if (!ends.emplace(each.space.offset, each.space.offset + each.space.size).second)
        return fail(errc::internal, "position {} is lent twice", each.space.offset);
      lent += each.space.size;
    }
  }
  std::uint64_t previous_end = 0;
  for (const auto& [offset, end] : ends)
    if (offset < std::exchange(previous_end, end) || end > config_.capacity)
      return fail(errc::internal, "the credit at {} overlaps another, or the pool's end", offset);
  if (lent + space_.free_bytes() != config_.capacity)
    return fail(errc::internal, "{} lent and {} free do not make {}", lent, space_.free_bytes(),
                config_.capacity);
  if (queue_.size() > config_.queue_limit || queue_.size() != deadlines_.size())
    return fail(errc::internal, "the queue is over its limit, or has lost a deadline");
  return {};
}

} // namespace towpath
