#include <towpath/kv/leader/change_feed.hpp>

#include <towpath/kv/directory/directory_protocol.hpp>

namespace towpath::kv {

constexpr std::size_t remembered_changes = std::size_t{1} << 18U;

void change_feed::add(std::span<const key_change> changes) {
  if (places_.size() == 0)
    return;
  for (const auto& each : changes) {
    const auto at = next_++ % remembered_changes;
    tags_[at] = tag_of(each.key);
    places_[at] = tiers_.fastest_place(each.key);
  }
}

watch_reply change_feed::since(std::uint64_t cursor) {
  const bool has_kept_up = places_.size() != 0;
  if (!tags_.try_ensure(remembered_changes) || !places_.try_ensure(remembered_changes) ||
      !has_kept_up || cursor == 0 || cursor > next_ || next_ - cursor > remembered_changes)
    return {.cursor = places_.size() != 0 ? next_ : 0, .has_gap = 1};
  watch_reply content{.cursor = next_};
  content.tags.reserve(next_ - cursor);
  content.states.reserve(next_ - cursor);
  for (; cursor < next_; ++cursor) {
    content.tags.push_back(tags_[cursor % remembered_changes]);
    content.states.push_back(places_[cursor % remembered_changes]);
  }
  return content;
}

} // namespace towpath::kv
