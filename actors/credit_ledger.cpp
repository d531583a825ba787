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
    : config_(normalised(config)), space_(config_.capacity),
      // A holder that may have everything waits for space like anyone else, and holds up the queue.
      leases_(config_.holder_limit < config_.capacity ? config_.holder_limit : UINT64_MAX,
              config_.lease_timeout) {}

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
  const auto ended = leases_.release(holder, lease);
  if (!ended)
    return fail(errc::stale_handle,
                "credit {} is not held by its releaser: it was released before, or revoked",
                static_cast<std::uint64_t>(lease));
  space_.release(ended->asset);
  serve_queue(now);
  return {};
}

void credit_ledger::cancel(holder_id holder, std::uint64_t tag, time_point now) {
  renew(holder, now);
  end_requests(holder, tag, fail(errc::cancelled, "the request for a credit was cancelled"));
  serve_queue(now);
}

void credit_ledger::renew(holder_id holder, time_point now) {
  leases_.lift_quarantine(holder, now);
  leases_.heard_from(holder);
}

void credit_ledger::revoke(holder_id holder, time_point now) {
  end_requests(holder, std::nullopt, fail(errc::peer_lost, "the requester of the credit is gone"));
  for (const auto& ended : leases_.close(holder))
    space_.release(ended.asset);
  serve_queue(now);
}

void credit_ledger::advance(time_point now) {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now)
    decide(deadlines_.begin()->second,
           fail(errc::timeout, "no credit became free in time; {} of the pool's {} are in use",
                config_.capacity - space_.free_bytes(), config_.capacity));
  for (const auto& hung : leases_.advance(now))
    for (const auto& ended : hung.revoked)
      space_.release(ended.asset);
  serve_queue(now);
}

time_point credit_ledger::next_wakeup() const {
  return std::min(leases_.next_wakeup(), deadlines_.empty() ? never : deadlines_.begin()->first);
}

void credit_ledger::serve_queue(time_point now) {
  std::set<holder_id> at_their_limit;
  for (auto next = queue_.begin(); next != queue_.end();) {
    const auto [lease, wanted] = *next++;
    const auto& held = leases_.open(wanted.holder);
    if (wanted.size > leases_.allowance(held.charged, wanted.size) ||
        at_their_limit.contains(wanted.holder)) {
      at_their_limit.insert(wanted.holder);
      continue;
    }
    const auto space = space_.allocate(wanted.size);
    if (!space)
      return;
    leases_.grant(wanted.holder, lease,
                  {.asset = *space,
                   .charge = space->size,
                   .if_hung = wanted.if_hung,
                   .quarantined = held.quarantined != 0},
                  now);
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

credit_pool_stats credit_ledger::stats() const {
  credit_pool_stats totals{.used = config_.capacity - space_.free_bytes(),
                           .waiting = queue_.size()};
  for (const auto& [holder, held] : leases_.accounts()) {
    totals.leases += held.leases.size();
    totals.quarantined += held.quarantined;
  }
  return totals;
}

status credit_ledger::audit() const {
  std::map<std::uint64_t, std::uint64_t> ends;
  std::uint64_t lent = 0;
  for (const auto& [holder, held] : leases_.accounts())
    for (const auto& [lease, each] : held.leases) {
      const auto [offset, size] = each.asset;
      if (!ends.emplace(offset, offset + size).second || size > config_.holder_limit)
        return fail(errc::internal, "position {} is lent twice, or past the holders' limit",
                    offset);
      lent += size;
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
  return leases_.audit();
}

} // namespace towpath
