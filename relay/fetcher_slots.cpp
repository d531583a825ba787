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
  slots_[link] = std::make_shared<shared_slots>(shared_slots{
      std::move(memory), slot_table{{static_cast<std::byte*>(table->data), table->bytes()}},
      static_cast<receiver_number>(answer->ready)});
}

bool fetcher::claim(get& work, const peer& sender) {
  const auto slots = slots_.find(*work.link);
  if (slots == slots_.end() || work.order.borrow || std::exchange(work.has_tried_slot, true))
    return false;
  const auto& put = work.order.metadata;
  const bool reads_process =
      work.staged_because.empty() && !sender.always_staged.contains(way_of(work));
  const auto bytes = slots->second->table.claim(put.put, {put.secret, rank_, reads_process},
                                                slots->second->number);
  if (!bytes)
    return false;
  work.claimed_in = slots->second;
  auto content = decode_offer(*bytes);
  if (!content) {
    end(work, content.error());
    return true;
  }
  work.witness = std::move(content->witness);
  work.secret_seen = work.witness ? ~put.secret : put.secret;
  work.asked = verb::open;
  if (const auto begun =
          on_reply(work, {.ready = work.offsets.back(), .tensors = std::move(content->tensors)});
      !begun)
    end(work, begun);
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
  if (!slots)
    return false;
  const auto state = slots->table.end_claim(work.order.metadata.put, slots->number, phase);
  // Without a link, the sender looks at the slot when it sees the link close.
  if (state.is_finished() && state.watched && work.link) {
    const auto notice = phase == slot_phase::received ? verb::received : verb::abandon;
    host_.post_frame(*work.link, {frame_kind::notice, 0, encode(request_for(work, notice))});
  }
  return state.phase == phase;
}

} // namespace towpath::detail::relay
