#include <towpath/relay/operation_table.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>

namespace towpath::detail::relay {
namespace {

error cancelled() {
  return fail(errc::cancelled, "the operation was cancelled");
}

error closed() {
  return fail(errc::cancelled, "the relay is closed");
}

} // namespace

bool operation_table::add(const operation_facts& facts, time_point now, stopper stop) {
  if (!has_room_for(1)) {
    facts.completion->end(closes_at_ != never
                              ? closed()
                              : fail(errc::overloaded,
                                     "{} operations are in flight, which is the limit",
                                     max_operations));
    return false;
  }
  set_deadline(entries_.emplace(facts.id, entry{facts, never, std::move(stop)}).first->second,
               deadline_after(facts.began.value_or(now), facts.timeout));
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
    stop(id, cancelled());
}

void operation_table::cancel(const cancel_actor_order& order) {
  // A staged put has ended for its caller, and stays for its receivers.
  const auto chosen = [&order](const operation_facts& each) {
    return each.origin.actor == order.actor &&
           each.origin.tag == order.tag.value_or(each.origin.tag) &&
           !each.completion->reached(relay_step::ended);
  };
  for (const auto id : await(chosen, order.completion))
    stop(id, cancelled());
}

void operation_table::cleanup(const cleanup_order& order) {
  // Operations with no id belong to no request.
  const auto chosen = [&order](const operation_facts& each) {
    return !each.request_id.empty() && each.request_id == order.request_id;
  };
  for (const auto id : await(chosen, order.completion))
    stop(id, fail(errc::cancelled, "request {} was cleaned up", quote(order.request_id)));
}

void operation_table::close(const close_order& order, time_point now) {
  closes_at_ = std::min(closes_at_, deadline_after(now, order.grace));
  for (const auto id : await([](const operation_facts&) { return true; }, order.completion))
    set_deadline(entries_.at(id), entries_.at(id).deadline);
}

std::vector<operation_id>
operation_table::await(const std::function<bool(const operation_facts&)>& chosen,
                       const std::shared_ptr<relay_completion>& completion) {
  std::set<operation_id> ids;
  for (const auto& [id, each] : entries_)
    if (chosen(each.facts))
      ids.insert(id);
  if (ids.empty())
    completion->end({});
  else
    drains_.push_back({ids, completion});
  return {ids.rbegin(), ids.rend()};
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
