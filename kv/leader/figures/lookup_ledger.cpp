#include <towpath/kv/leader/figures/lookup_ledger.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/kv/directory/directory_protocol.hpp>

namespace towpath::kv {
namespace {

constexpr std::size_t mark_slots = std::size_t{1} << 18U;
constexpr std::chrono::seconds mark_lifetime{60};
constexpr std::size_t remembered_requests = 4096;

// Each row is eight series of the metrics. When all are taken, idle ones make way.
constexpr std::size_t max_rows = 256;
constexpr std::chrono::minutes row_lifetime{10};

std::uint16_t seconds_of(time_point now) {
  return static_cast<std::uint16_t>(now.time_since_epoch() / std::chrono::seconds{1});
}

/// These bits are none of those that pick the slot, and never zero.
std::uint32_t check_of(std::uint64_t tag) {
  return static_cast<std::uint32_t>(tag >> 32U) | 1U;
}

} // namespace

std::vector<miss_reason> explain_misses(std::span<const key_fate> fates) {
  const auto has_reason = [](const key_fate& each) {
    return !each.is_held && each.loss != miss_reason::never_seen;
  };
  std::vector<miss_reason> reasons(fates.size());
  const auto first = std::ranges::find_if(fates, has_reason);
  if (first == fates.end())
    return reasons;
  auto known = fates.size();
  while (!fates[known - 1].is_held && !has_reason(fates[known - 1]))
    --known;
  auto current = first->loss;
  for (std::size_t at = 0; at < known; ++at)
    reasons[at] = current = has_reason(fates[at]) ? fates[at].loss : current;
  return reasons;
}

bool lookup_ledger::is_repeat(std::string_view request_id, std::span<const block_key> keys) {
  if (request_id.empty())
    return false;
  recent_requests_.resize(remembered_requests);
  const auto hash = checksum_of(std::as_bytes(std::span{request_id}), tag_of(keys.back()));
  return std::exchange(recent_requests_[hash % remembered_requests], hash) == hash;
}

void lookup_ledger::mark(std::span<const block_key> keys, std::size_t found, bool repeat,
                         time_point now) {
  if (!marks_.try_ensure(mark_slots))
    return;
  marks_until_ = now + mark_lifetime;
  const auto time = seconds_of(now);
  for (std::size_t at = 0; at < keys.size(); ++at) {
    const auto tag = tag_of(keys[at]);
    auto& slot = marks_[tag % mark_slots];
    const bool is_live = slot.check == check_of(tag) &&
                         static_cast<std::uint16_t>(time - slot.time) < mark_lifetime.count();
    const auto lookups = std::clamp((is_live ? slot.lookups : 0) + (repeat ? 0 : 1), 1, UINT8_MAX);
    // What a repeat finds has not been counted, so its loss must not be either.
    const bool was_found = repeat && is_live ? slot.was_found : at < found;
    slot = {check_of(tag), time, static_cast<std::uint8_t>(lookups), was_found};
  }
}

lookup_ledger::mark_slot* lookup_ledger::find_mark(const block_key& key) {
  const auto tag = tag_of(key);
  auto* slot = marks_.size() != 0 ? &marks_[tag % mark_slots] : nullptr;
  return slot != nullptr && slot->check == check_of(tag) && slot->lookups != 0 ? slot : nullptr;
}

std::optional<std::size_t> lookup_ledger::take_marks(std::span<const block_key> keys,
                                                     time_point now) {
  // Other requests share its first keys, so only the last tells whose lookup it was.
  const auto* last = now < marks_until_ ? find_mark(keys.back()) : nullptr;
  if (last == nullptr ||
      static_cast<std::uint16_t>(seconds_of(now) - last->time) >= mark_lifetime.count())
    return std::nullopt;
  std::size_t found = 0;
  for (std::size_t at = 0; at < keys.size(); ++at)
    if (auto* slot = find_mark(keys[at])) {
      --slot->lookups;
      found = slot->was_found ? at + 1 : found;
    }
  return found;
}

void lookup_ledger::unmark_miss(const block_key& key) {
  if (auto* slot = find_mark(key); slot != nullptr && !slot->was_found)
    slot->lookups = 0;
}

lookup_counts& lookup_ledger::counts_of(const block_space& space, time_point now) {
  auto found = rows_.find(std::tie(space.model, space.tenant));
  if (found == rows_.end()) {
    if (rows_.size() == max_rows && now >= tidy_at_) {
      std::erase_if(rows_,
                    [now](const auto& each) { return now > each.second.used + row_lifetime; });
      tidy_at_ = now + row_lifetime / 10;
    }
    if (rows_.size() == max_rows)
      return others_;
    found = rows_.try_emplace({space.model, space.tenant}).first;
  }
  found->second.used = now;
  return found->second.counts;
}

void lookup_ledger::add(const block_space& space, std::size_t asked,
                        std::span<const miss_reason> misses, time_point now) {
  auto& counts = counts_of(space, now);
  counts.asked += asked;
  total_.asked += asked;
  // A client may report more than was counted here, as after a change of its node.
  for (const auto why : misses.first(std::min<std::size_t>(misses.size(), counts.found()))) {
    ++counts.missed[static_cast<std::size_t>(why)];
    ++total_.missed[static_cast<std::size_t>(why)];
  }
}

std::vector<usage_stats> lookup_ledger::usage() const {
  std::vector<usage_stats> all;
  for (const auto& [name, each] : rows_)
    if (each.counts.asked != 0)
      all.push_back({std::get<0>(name), std::get<1>(name), each.counts});
  if (others_.asked != 0)
    all.push_back({.counts = others_, .is_others = true});
  return all;
}

} // namespace towpath::kv
