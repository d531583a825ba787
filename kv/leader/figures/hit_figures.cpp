#include <towpath/kv/leader/figures/hit_figures.hpp>

#include <towpath/kv/directory/holder_map.hpp>

namespace towpath::kv {

hit_figures::entry hit_figures::begin_lookup(const block_space& space,
                                             std::span<const block_key> keys,
                                             std::string_view request_id) {
  const entry begun{.is_lookup = true, .is_repeat = ledger_.is_repeat(request_id, keys)};
  asked_footprint_ = footprint(std::min(space.block_bytes, max_block_bytes));
  if (!begun.is_repeat)
    sample(keys, true);
  return begun;
}

hit_figures::entry hit_figures::begin_load(const block_space& space,
                                           std::span<const block_key> keys, time_point now) {
  const entry begun{.promised = ledger_.take_marks(keys, now)};
  asked_footprint_ = footprint(std::min(space.block_bytes, max_block_bytes));
  if (!begun.promised)
    sample(keys, true);
  return begun;
}

void hit_figures::on_shared(std::span<const block_key> keys) {
  sample(keys, false);
}

void hit_figures::sample(std::span<const block_key> keys, bool is_own) {
  const auto& index = tiers_.index_of(largest_tier());
  const auto each =
      index.indexed_blocks() != 0 ? index.used_bytes() / index.indexed_blocks() : asked_footprint_;
  if (each != 0)
    tiers_.curve().set_capacity((index.capacity() + members_bytes_) / each);
  tiers_.curve().on_lookup(keys, is_own);
}

std::size_t hit_figures::end(const entry& begun, const block_space& space,
                             std::span<const block_key> keys, std::size_t found, time_point now) {
  const auto fate_of = [&](std::size_t at) -> key_fate {
    if (!tiers_.holds(keys[at]))
      return {.loss = directory_.loss_of(tag_of(keys[at]))};
    // The first missing block can only be in a tier that does not answer.
    return at == found ? key_fate{.loss = miss_reason::timed_out} : key_fate{.is_held = true};
  };
  return count(begun, space, keys, found, fate_of, now);
}

void hit_figures::end(const entry& begun, const locate_request& wanted, const locate_reply& answer,
                      std::span<const miss_reason> losses, time_point now) {
  const auto is_held = held_flags(answer.runs, wanted.keys.size());
  const auto found = std::find(is_held.begin(), is_held.end(), false) - is_held.begin();
  const auto fate_of = [&](std::size_t at) { return key_fate{is_held[at], losses[at]}; };
  count(begun, wanted.space, wanted.keys, found, fate_of, now);
}

std::size_t hit_figures::count(const entry& begun, const block_space& space,
                               std::span<const block_key> keys, std::size_t found,
                               const std::function<key_fate(std::size_t)>& fate_of,
                               time_point now) {
  if (begun.is_lookup)
    ledger_.mark(keys, found, begun.is_repeat, now);
  if (begun.is_repeat)
    return found;
  // After a lookup, only what has been lost since then is news.
  const auto end = begun.promised.value_or(keys.size());
  std::vector<key_fate> fates;
  fates.reserve(end - std::min(found, end));
  for (auto at = found; at < end; ++at)
    fates.push_back(fate_of(at));
  ledger_.add(space, begun.promised ? 0 : keys.size(), explain_misses(fates), now);
  return std::min(found, end);
}

void hit_figures::on_changes(std::span<const key_change> changes) {
  for (const auto& [key, why] : changes)
    if (why == miss_reason::never_seen)
      ledger_.unmark_miss(key);
}

void hit_figures::on_shortfall(const shortfall_notice& report, time_point now) {
  const auto add = [this, space = report.space, now,
                    missed = std::min<std::size_t>(report.missed, max_blocks_per_call)](auto why) {
    ledger_.add(space, 0, std::vector<miss_reason>(missed, why), now);
  };
  if (const auto why = miss_reason_from(report.reason); why != miss_reason::never_seen)
    return add(why);
  const auto explain = [add](const locate_request&, const locate_reply& answer,
                             std::span<const miss_reason> losses) {
    // A block that is still there did not come up from its tier in time.
    add(!answer.runs.empty() ? miss_reason::timed_out
                             : std::max(losses.front(), miss_reason::evicted));
  };
  if (!report.keys.empty())
    directory_.locate({{report.keys.front()}, locate_purpose::other, 2000}, explain, now);
}

std::size_t hit_figures::largest_tier() const {
  std::size_t largest = 0;
  for (std::size_t tier = 1; tier < tiers_.count(); ++tier)
    if (tiers_.index_of(tier).capacity() > tiers_.index_of(largest).capacity())
      largest = tier;
  return largest;
}

hit_figures::capacity hit_figures::own_capacity() const {
  const auto tier = largest_tier();
  return {tiers_.index_of(tier).capacity(), tier != 0 && tiers_.slow()[tier - 1].is_shared()};
}

void hit_figures::add_stats(cache_stats& totals) const {
  const auto& counts = totals.lookups = ledger_.total();
  totals.usage = ledger_.usage();
  const auto actual = static_cast<double>(counts.found()) /
                      static_cast<double>(std::max<std::uint64_t>(counts.asked, 1));
  const auto rates = tiers_.curve().hit_rates(actual);
  // Each member stands for its part of a shared tier, so that the cluster's sum is right.
  const auto [bytes, is_shared] = own_capacity();
  const auto own = is_shared ? bytes / totals.members : bytes;
  for (std::size_t at = 0; at < rates.size(); ++at)
    totals.sizing.push_back(
        {sizing_factors[at],
         static_cast<std::uint64_t>(static_cast<double>(own) * sizing_factors[at]), rates[at]});
}

} // namespace towpath::kv
