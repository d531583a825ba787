#include <towpath/relay/slot_receiver.hpp>

#include <towpath/core/copy/cold_memory.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/relay/protocol.hpp>
#include <towpath/transports/staging.hpp>

namespace towpath::detail::relay {

remote_tensor tensor_at(slot_places::place where, const tensor_description& like) {
  auto view = tensor_view::contiguous(nullptr, like.type, like.shape);
  return {where.region, where.address, like.type, std::move(view.shape), std::move(view.strides)};
}

bool joined_slots::claim(const relay_metadata& put, slot_places& content) const {
  content.count = put.tensors.size();
  return table_.claim(put.put, {put.secret, digest_of(put.tensors), rank_, reads_process_}, number_,
                      content);
}

bool joined_slots::end_claim(const relay_metadata& put, slot_phase phase) {
  const auto state = table_.end_claim(put.put, number_, phase);
  if (state.phase == slot_phase::received)
    received_[put.put % received_.size()].store(put.put, std::memory_order_relaxed);
  // If this fails the link is closing, and the sender looks at the slot when it sees that.
  if (state.is_finished() && state.watched)
    static_cast<void>(guarded([&] {
      const request notice{.wanted = phase == slot_phase::received ? verb::received : verb::abandon,
                           .put = put.put,
                           .secret = put.secret};
      return path_->send(channel_, {frame_kind::notice, 0, encode(notice)});
    }));
  return state.phase == phase;
}

bool joined_slots::get(const relay_metadata& put, std::span<const tensor_view> destinations,
                       const copy_kernels& kernels) {
  slot_places content;
  if (!claim(put, content))
    return false;
  const auto copy_all = [&]() -> result<bool> {
    for (std::size_t index = 0; index < destinations.size(); ++index)
      if (!copy(content.places[index], destinations[index], kernels))
        return false;
    std::uint64_t witness = ~put.secret;
    return !content.has_witness ||
           (copy(content.places[content.count], {&witness, dtype::u64}, kernels) &&
            witness == put.secret);
  };
  const auto copied = guarded(copy_all);
  const bool is_whole = copied && *copied;
  return end_claim(put, is_whole ? slot_phase::received : slot_phase::offered) && is_whole;
}

bool joined_slots::copy(slot_places::place from, const tensor_view& into,
                        const copy_kernels& kernels) const {
  const auto size = into.bytes();
  if (size == 0)
    return true;
  if (from.region != arena_region) {
    const pull_request pull{tensor_at(from, {into.type, into.shape}), into, {0, size}, kernels};
    return bool{path_->pull(channel_, pull, {})};
  }
  const auto& arena_bytes = memory_->bytes();
  if (from.address > arena_bytes.size() || size > arena_bytes.size() - from.address)
    return false;
  scatter(into, arena_bytes.data() + from.address, {0, size},
          plan_copy(kernels, size, {.threads = 1, .stores = stores_for_cold_memory(size)}));
  return true;
}

bool slot_receiver::get(const relay_metadata& put, std::span<const tensor_view> destinations,
                        const copy_kernels& kernels) {
  if (put.bytes() > max_bytes_)
    return false;
  std::unique_lock lock{mutex_};
  const auto found = senders_.find(put.sender);
  if (found == senders_.end() || found->second.address != put.address)
    return false;
  const auto slots = found->second.slots;
  lock.unlock();
  return slots->get(put, destinations, kernels);
}

void slot_receiver::add(const std::string& address, incarnation sender,
                        std::shared_ptr<joined_slots> slots) {
  const std::lock_guard lock{mutex_};
  if (!is_closed_)
    senders_[sender] = {address, std::move(slots)};
}

void slot_receiver::remove(incarnation sender, const joined_slots& slots) {
  const std::lock_guard lock{mutex_};
  if (const auto found = senders_.find(sender);
      found != senders_.end() && found->second.slots.get() == &slots)
    senders_.erase(found);
}

void slot_receiver::close() {
  const std::lock_guard lock{mutex_};
  is_closed_ = true;
  senders_.clear();
}

} // namespace towpath::detail::relay
