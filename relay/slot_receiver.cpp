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
  const auto copied =
      guarded([&] { return result<bool>{copy_all(put, content, destinations, kernels)}; });
  const bool is_whole = copied && *copied;
  return end_claim(put, is_whole ? slot_phase::received : slot_phase::offered) && is_whole;
}

bool joined_slots::copy_all(const relay_metadata& put, const slot_places& content,
                            std::span<const tensor_view> destinations,
                            const copy_kernels& kernels) const {
  const bool may_have_tail = content.has_witness && content.count == 1;
  bool needs_witness = content.has_witness && !may_have_tail;
  for (std::size_t index = 0; index < content.count; ++index) {
    const auto from = content.places[index];
    if (may_have_tail ? !read_process(put.put, from, destinations[index], kernels, needs_witness)
                      : !read_whole(from, destinations[index], kernels))
      return false;
  }
  std::uint64_t witness = ~put.secret;
  return !needs_witness ||
         (read_whole(content.places[content.count], {&witness, dtype::u64}, kernels) &&
          witness == put.secret);
}

bool joined_slots::read_process(std::uint64_t put, slot_places::place from, const tensor_view& into,
                                const copy_kernels& kernels, bool& has_used_kernel) const {
  const auto size = into.bytes();
  pull_request pull{tensor_at(from, {into.type, into.shape}), into, {}, kernels};
  for (auto& range = pull.range; range.end < size; has_used_kernel = true) {
    const auto tail = table_.tail(put);
    if (tail.from <= range.end)
      return read_arena(tail.end - (size - range.end), into, {range.end, size}, kernels);
    range = {range.end, std::min<std::uint64_t>(range.end + kernel_read_bytes, size)};
    if (!path_->pull(channel_, pull, {}))
      return false;
  }
  return true;
}

bool joined_slots::read_arena(std::uint64_t offset, const tensor_view& into, byte_range range,
                              const copy_kernels& kernels) const {
  const auto& bytes = memory_->bytes();
  if (offset > bytes.size() || range.size() > bytes.size() - offset)
    return false;
  const copy_options options{.threads = 1, .stores = stores_for_cold_memory(into.bytes())};
  scatter(into, bytes.data() + offset, range, plan_copy(kernels, range.size(), options));
  return true;
}

bool joined_slots::read_whole(slot_places::place from, const tensor_view& into,
                              const copy_kernels& kernels) const {
  const byte_range whole{0, into.bytes()};
  if (from.region == arena_region)
    return read_arena(from.address, into, whole, kernels);
  return bool{
      path_->pull(channel_, {tensor_at(from, {into.type, into.shape}), into, whole, kernels}, {})};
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
