#include <towpath/relay/operation_table.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>

namespace towpath::detail::relay {
namespace {

constexpr std::size_t max_operations = 65536;

error closed() {
  return fail(errc::cancelled, "the relay is closed");
}

} // namespace

bool operation_table::add(const operation_facts& facts, time_point now, stopper stop) {
  if (closes_at_ != never || entries_.size() == max_operations) {
    facts.completion->end(closes_at_ != never
                              ? closed()
                              : fail(errc::overloaded,
                                     "{} operations are in flight, which is the limit",
                                     max_operations));
    return false;
  }
  set_deadline(entries_.emplace(facts.id, entry{facts, never, std::move(stop)}).first->second,
               deadline_after(now, facts.timeout));
  return true;
}

void operation_table::end(operation_id id, status outcome, pooled_tensors tensors) {
  const auto ended = entries_.extract(id);
  deadlines_.erase({ended.mapped().deadline, id});
  ended.mapped().facts.completion->end(std::move(outcome), std::move(tensors));
  drains_.remove_if([id](drain_in_progress& each) {
    each.awaited.erase(id);
    if (each.awaited.empty())
      each.completion->end({});
    return each.awaited.empty();
  });
}

void operation_table::retime(const retime_order& order, time_point now) {
  const auto found = entries_.find(order.id);
  // A staged put has ended for its caller, whose waiting must not cut its life short.
  if (found == entries_.end() || found->second.facts.completion->reached(relay_step::ended))
    return;
  if (found->second.facts.firm && deadline_after(now, order.timeout) >= found->second.deadline)
    return;
  found->second.facts.timeout = order.timeout;
  set_deadline(found->second, deadline_after(now, order.timeout));
}

void operation_table::cancel(operation_id id) {
  if (const auto found = entries_.find(id);
      found != entries_.end() && !found->second.facts.completion->reached(relay_step::ended))
    stop(id, fail(errc::cancelled, "the operation was cancelled"));
}

void operation_table::drain(const drain_order& order, time_point now) {
  std::set<operation_id> chosen;
  for (const auto& [id, each] : entries_)
    if (!order.request_id || each.facts.request_id == *order.request_id)
      chosen.insert(id);
  if (!order.request_id)
    closes_at_ = std::min(closes_at_, deadline_after(now, order.grace));
  if (chosen.empty())
    return order.completion->end({});
  drains_.push_back({chosen, order.completion});
  // The newest first, so that none is handed the credit of another on its way out.
  for (auto id = chosen.rbegin(); id != chosen.rend(); ++id)
    if (order.request_id)
      stop(*id, fail(errc::cancelled, "request {} was cleaned up", quote(*order.request_id)));
    else
      set_deadline(entries_.at(*id), entries_.at(*id).deadline);
}

void operation_table::abandon(const error& reason) {
  while (!entries_.empty())
    end(entries_.begin()->first, reason);
}

void operation_table::advance(time_point now) {
  while (next_wakeup() <= now) {
    const auto [deadline, id] = deadlines_.extract(deadlines_.begin()).value();
    stop(id, deadline == closes_at_ ? closed()
                                    : fail(errc::timeout, "the operation did not end within {}",
                                           format_duration(entries_.at(id).facts.timeout)));
  }
}

void operation_table::set_deadline(entry& changed, time_point deadline) {
  deadlines_.erase({changed.deadline, changed.facts.id});
  changed.deadline = std::min(deadline, closes_at_);
  deadlines_.emplace(changed.deadline, changed.facts.id);
}

void operation_table::stop(operation_id id, const error& reason) {
  if (const auto found = entries_.find(id); found != entries_.end() && found->second.stop)
    std::exchange(found->second.stop, nullptr)(reason);
}

} // namespace towpath::detail::relay
