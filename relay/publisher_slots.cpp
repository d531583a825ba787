// How the publisher offers puts in shared memory, and learns what has become of them.

#include <towpath/relay/publisher.hpp>

#include <towpath/core/fail.hpp>

namespace towpath::detail::relay {
namespace {

// More would not fit a slot.
constexpr std::size_t max_offered_tensors = 16;

} // namespace

status outcome_of(slot_state finished) {
  return finished.phase == slot_phase::received ? status{} : receiver_gave_up();
}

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
  constexpr std::int64_t width = slot_bytes;
  const remote_tensor table{0,
                            pool_.capacity(),
                            dtype::u8,
                            {static_cast<std::int64_t>(slots_.size()), width},
                            {width, 1}};
  send_reply(link, call, {.ready = number, .tensors = {table}});
}

void publisher::offer_in_slot(put& work) {
  const auto& order = work.order;
  if (joined_.empty() || work.closing || work.staging || order.receivers != 1 ||
      !work.readers.empty() || order.tensors.size() > max_offered_tensors ||
      (order.stage ? !work.is_staged() : bool{order.gpu}) || std::exchange(work.was_offered, true))
    return;
  // Copying a small tensor takes less time than the system calls that read it in place.
  work.offers_copy = !work.in_pool && work.credit && work.size() <= pool_.capacity() &&
                     (order.stage || work.size() <= inline_bytes);
  const auto link = joined_.begin()->second;
  std::vector<exposure> exposed;
  offer content;
  const auto expose = [&](const tensor_view& tensor, remote_tensor& into) {
    auto made = expose_tensor(*host_.path(link.path), link.channel, tensor);
    if (made)
      into = std::move(made->remote);
    if (made && made->hold)
      exposed.push_back(std::move(*made));
    return bool{made};
  };
  for (std::size_t index = 0; index < order.tensors.size(); ++index) {
    const auto& source = order.tensors[index];
    auto& remote = content.tensors.emplace_back();
    if (!(work.offers_copy ? expose(staged_view(work, index), remote) : expose(source, remote)))
      return;
    if (work.offers_copy && !work.is_staged())
      gather(pool_.memory()->bytes().data() + work.credit->offset + work.offsets[index], source,
             {0, source.bytes()}, {order.kernels.cached, 1});
  }
  const bool reads_process =
      !work.offers_copy && std::ranges::any_of(order.tensors, [this](const tensor_view& each) {
        return each.elements() != 0 && !pool_.memory()->offset_of(each);
      });
  if (reads_process && !expose({&work.order.secret, dtype::u64}, content.witness.emplace()))
    return;
  const auto rank = order.ranks.empty() ? std::nullopt : std::optional{order.ranks.front()};
  const auto id = order.facts.id;
  work.in_slot =
      slots_.offer(id, {order.secret, rank, reads_process}, encode(content), work.watched);
  if (!work.in_slot)
    return;
  work.offered = std::move(exposed);
  if (!work.watched)
    unwatched_.emplace_back(id, host_.time());
}

bool publisher::collect(put& work) {
  if (!work.in_slot || !slots_.state(work.order.facts.id).is_finished())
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
  if (work.in_slot && slots_.watch(id).is_finished() && collect(work))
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

void publisher::withdraw_all() {
  for (auto& [id, work] : puts_)
    if (std::exchange(work.in_slot, false))
      slots_.withdraw(id);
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
  work.in_slot = false;
  work.offered.clear();
  return true;
}

status publisher::leave_slot_for(put& work, const receiver& asking) {
  if (!work.in_slot)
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
