#include <towpath/relay/slot_sender.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/relay/environment.hpp>
#include <towpath/relay/protocol.hpp>
#include <towpath/transports/staging.hpp>

#include <algorithm>

namespace towpath::detail::relay {
namespace {

constexpr std::uint64_t tail_step = 64 * kib;

std::uint64_t packed_size(std::span<const tensor_view> tensors) {
  std::uint64_t size = 0;
  for (const auto& each : tensors)
    size += round_up(each.bytes(), pool_alignment);
  return size;
}

} // namespace

error receiver_gave_up() {
  return fail(errc::cancelled, "the receiver gave up before it had the data");
}

status outcome_of(slot_state finished) {
  return finished.phase == slot_phase::received ? status{} : receiver_gave_up();
}

slot_sender::slot_sender(const environment& world, std::function<time_point()> clock)
    : pool_(world.memory->bytes().data(), world.pool_size()),
      slots_({pool_.data() + pool_.size(), world.slot_count * slot_bytes}),
      tail_(pool_.data() + pool_.size() + world.slot_count * slot_bytes, world.tail_bytes),
      clock_(std::move(clock)), held_(world.slot_count), witnesses_(world.slot_count) {}

std::uint64_t slot_sender::offset_of(const void* data) const {
  return reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(pool_.data());
}

bool slot_sender::is_in_pool(const tensor_view& tensor) const {
  const auto offset = offset_of(tensor.data);
  return tensor.elements() == 0 || (offset < pool_.size() && tensor.is_contiguous() &&
                                    tensor.bytes() <= pool_.size() - offset);
}

bool slot_sender::hold(put_order& order) {
  const bool is_plain = !order.stage && !order.gpu && order.absent.empty();
  const bool needs_credit =
      !std::ranges::all_of(order.tensors, [this](const auto& each) { return is_in_pool(each); });
  const auto credit = needs_credit ? packed_size(order.tensors) : 0;
  const std::lock_guard lock{mutex_};
  const bool may_hold = is_plain && path_;
  is_in_use_ = is_in_use_ || may_hold;
  const auto now = may_hold ? clock_() : time_point{};
  if (!may_hold || !free_credit_ || orders_noted_ != orders_counted_ ||
      held_credit_ + credit > *free_credit_ || next_look_ == never ||
      deadline_after(now, order.facts.timeout) < next_look_ ||
      !write_slot(order, order.tensors, false)) {
    ++orders_noted_;
    return false;
  }
  order.facts.began = now;
  auto& place = held_[order.facts.id % held_.size()];
  place.emplace(held_put{std::move(order), credit});
  ++held_count_;
  held_credit_ += credit;
  return true;
}

std::optional<slot_sender::held_put>* slot_sender::find(operation_id id) {
  auto* place = held_count_ != 0 ? &held_[id % held_.size()] : nullptr;
  return place != nullptr && *place && (*place)->order.facts.id == id ? place : nullptr;
}

bool slot_sender::retime(const retime_order& order) {
  const std::lock_guard lock{mutex_};
  auto* place = find(order.id);
  if (place == nullptr)
    return false;
  const auto now = clock_();
  const auto deadline = deadline_after(now, order.timeout);
  if (deadline < next_look_)
    return false;
  if (auto& facts = (*place)->order.facts;
      !facts.firm || deadline < deadline_after(*facts.began, facts.timeout)) {
    facts.timeout = order.timeout;
    facts.began = now;
  }
  return true;
}

bool slot_sender::collect(operation_id id) {
  std::unique_lock lock{mutex_};
  auto* place = find(id);
  if (place == nullptr || !slots_.state(id).is_finished())
    return false;
  end(*place, lock, {});
  return true;
}

bool slot_sender::stage_more(operation_id id) {
  // The lock keeps the put from ending, after which its source could be freed.
  const std::lock_guard lock{mutex_};
  const auto* place = find(id);
  if (place == nullptr || (*place)->credit <= slot_buffer_bytes ||
      (*place)->credit > brief_pull_bytes || (*place)->order.tensors.size() != 1)
    return false;
  const auto& order = (*place)->order;
  const auto size = order.tensors[0].bytes();
  if (tail_owner_ != id) {
    // A receiver that has begun reads the first piece without looking again.
    if (slots_.state(tail_owner_).phase != slot_phase::free ||
        (size <= kernel_read_bytes && slots_.state(id).phase != slot_phase::offered))
      return false;
    tail_owner_ = id;
    tail_size_ = 0;
  }
  const auto step = std::min(tail_step, std::min<std::uint64_t>(size, tail_.size()) - tail_size_);
  if (step == 0)
    return false;
  tail_size_ += step;
  const auto from = size - tail_size_;
  gather(tail_.last(tail_size_).data(), order.tensors[0], {from, from + step},
         {order.kernels.cached, 1});
  slots_.set_tail(id, {from, offset_of(tail_.data()) + tail_.size()});
  return true;
}

void slot_sender::drop_all(const error& reason) {
  for (auto& each : held_)
    if (std::unique_lock lock{mutex_}; each)
      end(each, lock, reason);
}

void slot_sender::end(std::optional<held_put>& place, std::unique_lock<std::mutex>& lock,
                      const error& reason) {
  auto ended = std::move(place->order);
  const auto last = slots_.withdraw(ended.facts.id);
  --held_count_;
  held_credit_ -= place->credit;
  place.reset();
  lock.unlock();
  ended.offer.reset();
  ended.keep_alive = nullptr;
  ended.facts.completion->end(last.is_finished() ? outcome_of(last) : reason);
}

void slot_sender::note_order() {
  const std::lock_guard lock{mutex_};
  ++orders_noted_;
}

std::vector<put_order> slot_sender::take() {
  std::vector<put_order> taken;
  const std::lock_guard lock{mutex_};
  if (held_count_ == 0)
    return taken;
  taken.reserve(held_count_);
  for (auto& each : held_)
    if (each)
      taken.push_back(std::move(std::exchange(each, std::nullopt)->order));
  std::ranges::sort(taken, std::greater{}, [](const put_order& each) { return each.facts.id; });
  if (free_credit_)
    *free_credit_ -= std::min(*free_credit_, held_credit_);
  held_count_ = held_credit_ = 0;
  return taken;
}

time_point slot_sender::allow(std::optional<std::uint64_t> credit, time_point now) {
  const std::lock_guard lock{mutex_};
  free_credit_ = credit;
  orders_counted_ = orders_read_;
  // What has been held since the last `take` may have a deadline as early as `next_look_`.
  if (held_count_ == 0 && (next_look_ <= now || next_look_ == never))
    next_look_ = std::exchange(is_in_use_, false) ? now + look_period : never;
  return next_look_;
}

void slot_sender::expose_on(std::shared_ptr<transport> path, channel_id channel) {
  const std::lock_guard lock{mutex_};
  path_.swap(path);
  channel_ = channel;
}

bool slot_sender::offer(put_order& order, std::span<const tensor_view> tensors, bool watched) {
  const std::lock_guard lock{mutex_};
  return write_slot(order, tensors, watched);
}

bool slot_sender::write_slot(put_order& order, std::span<const tensor_view> tensors, bool watched) {
  const auto id = order.facts.id;
  if (!path_ || order.receivers != 1 || tensors.size() > max_slot_tensors ||
      !slots_.is_vacant(id) || held_[id % held_.size()])
    return false;
  std::vector<std::shared_ptr<void>> holds;
  const auto expose = [&](const tensor_view& tensor, slot_places::place& into) {
    auto exposed = path_->expose(channel_, tensor);
    if (exposed)
      into = {exposed->remote.region, exposed->remote.address};
    if (exposed && exposed->hold)
      holds.push_back(std::move(exposed->hold));
    return bool{exposed};
  };
  // Copying a small tensor takes less time than the system calls that read it in place.
  auto* buffer = packed_size(tensors) <= slot_buffer_bytes ? slots_.buffer(id) : nullptr;
  slot_places content;
  for (const auto& each : tensors) {
    auto& place = content.places[content.count++];
    if (is_in_pool(each)) {
      place = {arena_region, each.elements() != 0 ? offset_of(each.data) : 0};
    } else if (buffer != nullptr) {
      gather(buffer, each, {0, each.bytes()}, {order.kernels.cached, 1});
      place = {arena_region, offset_of(buffer)};
      buffer += round_up(each.bytes(), pool_alignment);
    } else if (each.is_contiguous() && expose(each, place)) {
      content.has_witness = true;
    } else {
      return false;
    }
  }
  auto& witness = witnesses_[id % witnesses_.size()] = order.secret;
  if (content.has_witness && !expose({&witness, dtype::u64}, content.places[content.count]))
    return false;
  const auto rank = order.ranks.empty() ? std::nullopt : std::optional{order.ranks.front()};
  slots_.offer(id, {order.secret, digest_of(tensors), rank}, content, watched);
  order.offer = std::move(holds);
  return true;
}

} // namespace towpath::detail::relay
