#include <towpath/kv/leader/sizing/sampled_stack.hpp>

#include <algorithm>
#include <bit>
#include <utility>

namespace towpath::kv {
namespace {

/// A cache evicts once it is over its size by this part, and then until it is under by as much.
/// Ranking a level so pays for many evictions, and the mean size stays right.
constexpr std::size_t slack_divisor = 16;

// A rank has the leading bits of the worth, then the recency, then the entry.
constexpr unsigned id_bits = 13;
constexpr unsigned recency_bits = 32;
constexpr unsigned worth_bits = 64 - recency_bits - id_bits;
static_assert(sampled_stack::max_entries == 1U << id_bits);

/// Moves the `count` lowest of some distinct values to the front. Unlike
/// `std::nth_element`, it does not branch on each comparison, which cannot be predicted.
void select_lowest(std::span<std::uint64_t> values, std::size_t count) {
  while (count > 0 && count < values.size()) {
    const auto pivot = std::exchange(values[values.size() / 2], values.back());
    std::size_t lower = 0;
    for (auto& each : values.first(values.size() - 1)) {
      const auto value = std::exchange(each, values[lower]);
      values[lower] = value;
      lower += value < pivot ? 1 : 0;
    }
    values.back() = std::exchange(values[lower], pivot);
    if (count <= lower) {
      values = values.first(lower);
    } else {
      values = values.subspan(lower + 1);
      count -= lower + 1;
    }
  }
}

} // namespace

sampled_stack::sampled_stack(const eviction_policy& policy)
    : policy_(&policy), entries_(max_entries), buckets_(max_entries, no_entry) {
  members_[levels].resize(max_entries);
  for (entry_id id = 0; id < max_entries; ++id) {
    entries_[id] = {.position = id, .level = levels};
    members_[levels][id] = id;
  }
}

sampled_stack::sighting sampled_stack::touch(key_bits key, std::size_t nearest,
                                             std::optional<std::uint16_t> kind, bool is_counted) {
  auto& link = link_to(key);
  if (link == no_entry) {
    if (nearest == levels)
      return {levels};
    link = members_[levels].back();
    auto& added = entries_[link];
    added.key = key;
    added.next = no_entry;
    added.kind = 0;
    added.counts = 0;
  }
  auto& self = entries_[link];
  const sighting found{self.level, self.counts};
  if (is_counted && self.counts < max_counts)
    ++self.counts;
  self.time = now_;
  self.request = request_;
  self.kind = kind.value_or(self.kind);
  if (nearest < found.level)
    move(link, nearest);
  return found;
}

void sampled_stack::reclassify(key_bits key, std::uint16_t kind) {
  if (const auto id = link_to(key); id != no_entry) {
    entries_[id].kind = kind;
    entries_[id].time = now_;
  }
}

void sampled_stack::evict(const std::array<std::size_t, levels>& sizes) {
  std::size_t smaller = 0;
  for (std::size_t level = 0; level < levels; smaller += members_[level++].size()) {
    const auto held = smaller + members_[level].size();
    if (const auto slack = sizes[level] / slack_divisor; held > sizes[level] + slack)
      demote(level, held - (sizes[level] - slack));
  }
}

void sampled_stack::thin_out(key_bits limit) {
  for (std::size_t level = 0; level < levels; ++level)
    for (auto at = members_[level].size(); at-- > 0;)
      if (const auto id = members_[level][at]; entries_[id].key > limit)
        move(id, levels);
}

sampled_stack::entry_id& sampled_stack::link_to(key_bits key) {
  auto* link = &buckets_[key % max_entries];
  while (*link != no_entry && entries_[*link].key != key)
    link = &entries_[*link].next;
  return *link;
}

void sampled_stack::move(entry_id id, std::size_t level) {
  auto& self = entries_[id];
  members_[level].push_back(id);
  auto& old = members_[self.level];
  old[self.position] = old.back();
  entries_[old.back()].position = self.position;
  old.pop_back();
  self.position = static_cast<entry_id>(members_[level].size() - 1);
  self.level = level & 7U;
  if (level == levels)
    link_to(self.key) = self.next;
}

void sampled_stack::demote(std::size_t level, std::size_t count) {
  ranks_.clear();
  ranks_.reserve(members_[level].size());
  for (const auto id : members_[level]) {
    const auto& self = entries_[id];
    if (self.request == request_)
      continue;
    // Floats that are not negative have the same order as their bits.
    const auto worth = std::bit_cast<std::uint32_t>(policy_->worth(self.kind, now_ - self.time));
    const std::uint32_t recency = self.request - request_;
    ranks_.push_back(
        (std::uint64_t{worth >> (31 - worth_bits)} << recency_bits | recency) << id_bits | id);
  }
  select_lowest(ranks_, count);
  for (const auto rank : std::span{ranks_}.first(std::min(count, ranks_.size())))
    move(static_cast<entry_id>(rank % max_entries), level + 1);
}

} // namespace towpath::kv
