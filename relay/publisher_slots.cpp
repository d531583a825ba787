// How the publisher offers puts in shared memory, and learns what has become of them.

#include <towpath/relay/publisher.hpp>

#include <towpath/core/fail.hpp>

namespace towpath::detail::relay {

void publisher::join(link_id link, std::uint64_t call, const request& wanted) {
  if (slots_.size() == 0 || wanted.have != slot_layout_version ||
      !host_.path(link.path)->maps_arenas())
    return send_reply(link, call, {fail(errc::not_implemented, "there are no such slots")});
  const auto arrival =
      receivers_.try_emplace(link, receiver{wanted.rank, ++arrivals_}).first->second.arrival;
  auto number = static_cast<std::uint16_t>(arrival);
  // A transport has far fewer links than there are numbers.
  while (joined_.try_emplace(receiver_number{number}, link).first->second != link)
    ++number;
  on_joined_changed();
  constexpr std::int64_t width = slot_bytes;
  const remote_tensor table{0,
                            pool_.capacity(),
                            dtype::u8,
                            {static_cast<std::int64_t>(slots_.size()), width},
                            {width, 1}};
  send_reply(link, call, {.ready = number, .tensors = {table}});
}

void publisher::on_joined_changed() {
  if (joined_.empty())
    return slot_sender_->expose_on(nullptr, {});
  const auto link = joined_.begin()->second;
  slot_sender_->expose_on(host_.path(link.path), link.channel);
}

void publisher::take_held_puts() {
  taken_ = slot_sender_->take();
  for (; !taken_.empty(); taken_.pop_back())
    add(std::move(taken_.back()));
}

void publisher::stop_holding() {
  // This is never answered.
  slot_sender_->note_order();
  take_held_puts();
}

void publisher::offer_in_slot(put& work) {
  auto& order = work.order;
  if (joined_.empty() || work.closing || work.staging || !work.readers.empty() ||
      (order.stage ? !work.is_staged() : bool{order.gpu}) || std::exchange(work.was_offered, true))
    return;
  if (slot_sender_->offer(order, sources_for(work, {.staged = order.stage}), work.watched) &&
      !work.watched)
    unwatched_.emplace_back(order.facts.id, host_.time());
}

bool publisher::collect(put& work) {
  if (!work.in_slot() || !slots_.state(work.order.facts.id).is_finished())
    return false;
  close(work, {});
  return true;
}

void publisher::watch(operation_id id) {
  const auto found = puts_.find(id);
  if (found == puts_.end())
    return;
  auto& work = found->second;
  work.watched = true;
  if (work.in_slot() && slots_.watch(id).is_finished() && collect(work))
    advance(work);
}

void publisher::watch_offers(time_point offered_by) {
  while (!unwatched_.empty()) {
    const auto [id, offered_at] = unwatched_.front();
    if (const auto phase = slots_.state(id).phase;
        offered_at > offered_by && (phase == slot_phase::offered || phase == slot_phase::claimed))
      return;
    unwatched_.pop_front();
    watch(id);
  }
}

void publisher::collect_all() {
  for (auto next = puts_.begin(); next != puts_.end();)
    if (auto& work = next++->second; collect(work))
      advance(work);
  serve_queues();
}

void publisher::withdraw_all(const error& reason) {
  slot_sender_->expose_on(nullptr, {});
  for (auto& [id, work] : puts_)
    if (work.in_slot()) {
      slots_.withdraw(id);
      work.order.offer.reset();
    }
  for (const auto& each : std::exchange(taken_, {}))
    if (each.facts.completion) {
      slots_.withdraw(each.facts.id);
      each.facts.completion->end(reason);
    }
  slot_sender_->drop_all(reason);
}

std::optional<link_id> publisher::claimant(slot_state seen) const {
  const auto found = joined_.find(seen.claimant);
  if (seen.phase != slot_phase::claimed || found == joined_.end())
    return std::nullopt;
  return found->second;
}

bool publisher::leave_slot(put& work, slot_state seen) {
  if (!slots_.withdraw_if_still(work.order.facts.id, seen))
    return false;
  work.order.offer.reset();
  return true;
}

status publisher::leave_slot_for(put& work, const receiver& asking) {
  if (!work.in_slot())
    return {};
  const auto seen = slots_.state(work.order.facts.id);
  // A rank's replacement takes over from the process before it, which may only be frozen.
  const auto earlier = claimant(seen);
  const bool is_held =
      earlier && (work.order.ranks.empty() || receivers_.at(*earlier).arrival >= asking.arrival);
  if (is_held || seen.is_finished() || !leave_slot(work, seen))
    return put_is_taken();
  return {};
}

} // namespace towpath::detail::relay
