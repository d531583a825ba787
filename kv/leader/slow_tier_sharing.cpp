// A tier that several nodes write to. Each lists it again and again, takes in what the others have
// written, forgets what they have removed, and evicts what is over the size that they all share.

#include <towpath/kv/leader/slow_tier.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/kv/tiers/inventory_fit.hpp>

namespace towpath::kv {
namespace {

using namespace std::chrono_literals;

// A large tier takes long to list, and each page costs money, so the pause grows with that time.
constexpr duration min_interval = 5s;
constexpr int interval_per_listing = 20;
constexpr duration min_early_interval = 200ms;
constexpr int early_interval_per_listing = 3;

} // namespace

/// A purge has its own listing, and must not race with one that brings its blocks back.
bool slow_tier::may_refresh() const {
  return is_shared() && listed_ && !is_refreshing() && purge_order_ == 0 && health_.readable() &&
         !index_.is_purging() && std::ranges::none_of(flushes_, [](const auto& each) {
           return each.second.purge.has_value();
         });
}

void slow_tier::refresh(std::vector<dispatch>& orders, time_point now) {
  if (is_shared() && sharing_.due == never)
    sharing_.due = now + min_interval;
  if (now < sharing_.due || !may_refresh())
    return;
  ++sharing_.listings;
  sharing_.began = now;
  sharing_.written_bytes = 0;
  sharing_.erased = {erasures_.begin(), erasures_.end()};
  const auto choose = [traits = traits_, room = working_capacity_,
                       limits = quotas()](const inventory& found) {
    return newest_that_fit(found, traits, room, limits);
  };
  orders.push_back(
      {sharing_.order = ++last_order_, {.verb = storage_verb::list, .choose = choose}});
}

void slow_tier::end_listing(storage_report report, time_point now) {
  sharing_.order = 0;
  if (report.outcome) {
    sharing_.merging = merge{std::move(report.found), std::move(report.kept)};
    return;
  }
  note_warning("listing_failed", name(),
               fmt::format("cannot see what other nodes have written to the {} tier: {}", name(),
                           report.outcome.error().message));
  end_refresh(now);
}

void slow_tier::merge_slice(time_point now) {
  auto& work = sharing_.merging;
  if (!work)
    return;
  for (std::size_t done = 0; done < slice_ && work->at != merge::stage::done; ++done)
    merge_one(*work);
  if (work->at == merge::stage::done)
    end_refresh(now);
}

void slow_tier::end_refresh(time_point now) {
  const auto took = now - sharing_.began;
  sharing_.merging.reset();
  sharing_.erased.clear();
  early_purges_.clear();
  sharing_.earliest = now + std::max(min_early_interval, early_interval_per_listing * took);
  sharing_.due = now + std::max(min_interval, interval_per_listing * took);
}

void slow_tier::merge_one(merge& work) {
  using stage = merge::stage;
  const auto at = work.cursor++;
  if (at >= (work.at == stage::drop ? index_.id_limit() : work.found.blocks.size())) {
    work.at = static_cast<stage>(static_cast<int>(work.at) + 1);
    work.cursor = 0;
    return;
  }
  if (work.at == stage::drop) {
    const auto block = static_cast<block_id>(at);
    if (index_.state(block) == block_state::whole &&
        sharing_.blocks[block].seen_in != sharing_.listings)
      remove_block(block, miss_reason::evicted);
    return;
  }
  const auto& entry = work.found.blocks[at];
  const auto block = index_.find(entry.key);
  const bool is_known = block != no_block && records_[block] == entry.record;
  if (work.at == stage::match && is_known) {
    sharing_.blocks[block].seen_in = sharing_.listings;
    if (!work.kept[at])
      evict(block);
  } else if (work.at == stage::add && !is_known && !sharing_.erased.contains(entry.record) &&
             // The entry may be the node's own write, whose report is still on its way.
             index_.state(block) != block_state::being_stored) {
    const auto& space = work.found.spaces[entry.space];
    sharing_.has_other_writers = true;
    if (work.kept[at] && !matches(early_purges_, space, entry.written_at))
      add_foreign(entry, space);
    else
      erase(entry.record);
  } else if (work.at == stage::link && is_known && is_foreign(block)) {
    index_.adopt(block, index_.find(entry.parent));
  }
}

void slow_tier::add_foreign(const stored_block& entry, const block_space& space) {
  // Of two objects for one key, all nodes keep the newer.
  if (const auto known = index_.find(entry.key); known != no_block) {
    if (entry.written_at > index_.written_at(known))
      erase(std::exchange(records_[known], entry.record));
    else if (entry.written_at < index_.written_at(known))
      erase(entry.record);
    return;
  }
  const auto block = insert(entry.key, space, std::min(entry.written_at, wall_clock_()));
  if (block == no_block)
    return;
  sharing_.blocks[block].is_foreign = true;
  mark_written(block, entry.record);
  index_.drop(block);
}

} // namespace towpath::kv
