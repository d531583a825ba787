// How the fetcher gets a put by its slot in the sender's shared memory, with no frame.

#include <towpath/relay/fetcher.hpp>

namespace towpath::detail::relay {

void fetcher::join(link_id link) {
  if (host_.path(link.path)->peer_arena(link.channel))
    host_.post_frame(
        link, {frame_kind::request, join_call,
               encode(request{.wanted = verb::join, .rank = rank_, .have = slot_layout_version})});
}

/// A link that has no slots, for whatever reason, does all in frames.
void fetcher::on_joined(link_id link, const frame& received) {
  const auto answer = decode_reply(received.payload);
  auto memory = host_.path(link.path)->peer_arena(link.channel);
  if (!answer || answer->tensors.size() != 1 || !memory)
    return;
  const auto& place = answer->tensors.front();
  const auto table = memory->view_of(place);
  if (!table || !table->is_contiguous() || place.address % pool_alignment != 0)
    return;
  const auto slots = slots_[link] = std::make_shared<joined_slots>(
      host_.path(link.path), link.channel, std::move(memory),
      slot_table{{static_cast<std::byte*>(table->data), table->bytes()}},
      static_cast<receiver_number>(answer->ready), rank_);
  // On any other path, it is the gets that make us look for a better one.
  if (const auto& [address, sender] = links_.at(link); link.path == 0)
    direct_->add(address, sender, slots);
}

void fetcher::leave(link_id link, const peer_key& sender) {
  if (const auto slots = slots_.extract(link))
    direct_->remove(sender.second, *slots.mapped());
}

bool fetcher::claim(get& work) {
  const auto slots = slots_.find(*work.link);
  const auto& put = work.order.metadata;
  slot_places content;
  if (slots == slots_.end() || work.order.borrow || !work.staged_because.empty() ||
      std::exchange(work.has_tried_slot, true) || !slots->second->claim(put, content))
    return false;
  work.claimed_in = slots->second;
  work.granted = {.ready = work.offsets.back()};
  for (std::size_t index = 0; index < content.count; ++index)
    work.granted.tensors.push_back(tensor_at(content.places[index], put.tensors[index]));
  if (content.has_witness)
    work.witness = tensor_at(content.places[content.count], {dtype::u64});
  work.secret_seen = content.has_witness ? ~put.secret : put.secret;
  begin_reading(work);
  return true;
}

void fetcher::confirm_claim(get& work) {
  if (work.witness) {
    work.pull = std::make_shared<pull_request>();
    work.pull->source = *std::exchange(work.witness, std::nullopt);
    work.pull->destination = {&work.secret_seen, dtype::u64};
    work.pull->range = {0, sizeof work.secret_seen};
    return start_pull(work);
  }
  if (work.secret_seen == work.order.metadata.secret && end_claim(work, slot_phase::received))
    end(work, {});
  else
    open(work);
}

bool fetcher::end_claim(get& work, slot_phase phase) {
  const auto slots = std::exchange(work.claimed_in, nullptr);
  return slots && slots->end_claim(work.order.metadata, phase);
}

} // namespace towpath::detail::relay
