// Finding blocks, and bringing them up from the slower tiers.

#include <towpath/kv/leader/leader_state.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

// A client that copies this much while the rest is read keeps both busy.
constexpr std::uint64_t early_answer_bytes = 16 * mib;

// How long a load that has nothing yet waits for others' leases, after the last sign of progress.
constexpr auto wait_for_leases = std::chrono::milliseconds{500};

} // namespace

std::size_t leader_state::source_of(const block_key& key, std::string_view tier) const {
  return std::ranges::find_if(tiers_,
                              [&](const slow_tier& each) {
                                return (tier.empty() || tier == each.name()) && each.can_read(key);
                              }) -
         tiers_.begin();
}

bool leader_state::is_filling(block_id block) const {
  return index_.state(block) == block_state::being_stored &&
         std::ranges::any_of(tiers_, [block](const auto& tier) { return tier.is_filling(block); });
}

/// A block that was read ahead counts for the tier that it came from, until it has been loaded.
block_state leader_state::place_of(const block_key& key, block_id block) const {
  const bool in_memory = index_.state(block) == block_state::whole;
  if (in_memory && (tiers_.empty() || came_from_[block] == 0))
    return block_state::whole;
  const auto tier = in_memory ? came_from_[block] - 1U : source_of(key);
  return tier == tiers_.size()         ? block_state::absent
         : tiers_[tier].name() == "s3" ? block_state::in_s3
                                       : block_state::on_disk;
}

reply leader_state::probe(const request& wanted) {
  reply content;
  const auto blocks = index_.find_all(wanted.keys);
  bool below_memory = false;
  for (std::size_t at = 0; at < blocks.size(); ++at) {
    const auto& key = wanted.keys[at];
    auto state = index_.state(blocks[at]);
    if (state != block_state::whole && source_of(key) != tiers_.size()) {
      state = block_state::whole;
      // What a GPU will read from a file is better left there.
      below_memory = below_memory || !tiers_[source_of(key)].is_read_directly();
    }
    if (wanted.verb == wire_verb::probe) {
      content.states.push_back(state);
    } else if (wanted.verb == wire_verb::remove) {
      content.blocks += state == block_state::absent ? 0 : 1;
      remove_everywhere(key);
    } else if (state == block_state::whole) {
      ++content.blocks;
      content.states.push_back(place_of(key, blocks[at]));
    } else {
      break;
    }
  }
  if (wanted.verb == wire_verb::lookup && below_memory)
    prefetch(wanted);
  return content;
}

void leader_state::prefetch(const request& wanted) {
  auto allowed = index_.capacity() / 2;
  for (const auto& tier : tiers_)
    allowed -= std::min(allowed, tier.bytes_to_read());
  pending_load load{{.wanted = wanted}};
  extend(load, allowed);
  shorten(load, 0);
}

void leader_state::start_load(waiting_call call, time_point now) {
  pending_load load{std::move(call)};
  auto& wanted = load.wanted;
  if (wanted.verb == wire_verb::place) {
    const auto first = std::ranges::find_if(wanted.keys, [&](const block_key& key) {
      return !is_in(wanted.to_tier, key) || !is_in(wanted.from_tier, key);
    });
    load.placed = static_cast<std::uint32_t>(first - wanted.keys.begin());
    if (load.placed != 0 && wanted.chained != 0)
      wanted.parent = {*std::prev(first)};
    wanted.keys.erase(wanted.keys.begin(), first);
  } else if (wanted.round == call_round::first) {
    counters_.requested_blocks += wanted.keys.size();
  }
  if (wanted.verb == wire_verb::pin && wanted.reads_files != 0 && answer_with_files(load))
    return;
  extend(load);
  note_use(load, kind_of_use(wanted));
  load.room_deadline = now + wait_for_leases;
  if (advance_load(load, now))
    return;
  if (admit_waiting(wanted)) {
    loads_.push_back(std::move(load));
  } else {
    load.deadline = now;
    advance_load(load, now);
  }
}

const slow_tier* leader_state::direct_source(const request& wanted, const block_key& key) const {
  const auto source = source_of(key, wanted.from_tier);
  if (source == tiers_.size() || !tiers_[source].is_read_directly() ||
      index_.state(index_.find(key)) != block_state::absent)
    return nullptr;
  const auto& tier = tiers_[source];
  return tier.index().fits(tier.index().find(key), wanted.space) ? &tier : nullptr;
}

/// If the load does not start with such blocks, it is only cut short before the first.
bool leader_state::answer_with_files(pending_load& load) {
  auto& wanted = load.wanted;
  if (config_.paths[path_and_channel_of(load.client).first] != "shm" ||
      wanted.part.size() != wanted.space.cells)
    return false;
  const auto is_direct = [&](const block_key& key) {
    return direct_source(wanted, key) != nullptr;
  };
  if (const auto first = std::ranges::find_if(wanted.keys, is_direct);
      first != wanted.keys.begin()) {
    load.files_follow = first != wanted.keys.end();
    wanted.keys.erase(first, wanted.keys.end());
    return false;
  }
  reply content;
  for (const auto& key : wanted.keys) {
    const auto* tier = direct_source(wanted, key);
    if (tier == nullptr || !tier->locate(key, content))
      break;
    ++content.blocks;
    ++hits_per_tier_[source_of(key, wanted.from_tier) + 1];
  }
  if (content.blocks == 0)
    return false;
  content.onward = content.blocks < wanted.keys.size() ? content.blocks : 0;
  counters_.hit_blocks += content.blocks;
  note_use(load, kind_of_use(wanted));
  answer(load.client, load.call, std::move(content));
  return true;
}

void leader_state::note_use(const pending_load& load, use_kind kind) {
  auto blocks = load.blocks;
  blocks.resize(load.wanted.keys.size());
  index_.use({kind, load.wanted.keys, blocks});
  if (tiers_.empty() || load.wanted.verb != wire_verb::pin)
    return;
  for (const auto block : load.blocks)
    if (kind == use_kind::load)
      mark_reused(block, true);
  write_behind(load.wanted, kind);
}

/// Holds further blocks of the leading run, and has those read that memory lacks.
void leader_state::extend(pending_load& load, std::uint64_t max_bytes) {
  const auto& wanted = load.wanted;
  const bool only_memory = wanted.from_tier == config_.tier_name;
  const auto fits = [&wanted](const prefix_index& index, block_id block) {
    return wanted.verb == wire_verb::lookup || index.fits(block, wanted.space);
  };
  const auto keys = std::span{wanted.keys}.subspan(load.blocks.size());
  const auto found = index_.find_all(keys);
  bool evicted = false;
  load.stopped_by = room::made;
  for (std::size_t at = 0; at < keys.size(); ++at) {
    auto block = evicted ? index_.find(keys[at]) : found[at];
    if (!wanted.from_tier.empty() && !is_in(wanted.from_tier, keys[at]))
      return;
    if ((index_.state(block) == block_state::whole || is_filling(block)) && fits(index_, block)) {
      index_.hold(block);
    } else {
      const auto source = only_memory ? tiers_.size() : source_of(keys[at], wanted.from_tier);
      if (source == tiers_.size() || index_.is_held(block))
        return;
      auto& tier = tiers_[source];
      const auto own = tier.index().find(keys[at]);
      const auto& space = tier.index().space_of(own);
      const auto bytes = footprint(space.block_bytes);
      if (!fits(tier.index(), own) || bytes > std::min(max_bytes, index_.capacity()))
        return;
      // What some ranks have stored of it is no use.
      index_.remove(block);
      evicted = true;
      if (load.stopped_by = make_room(bytes, true); load.stopped_by != room::made)
        return;
      const auto name = index_.namespaces().enter(space);
      block = index_.insert(keys[at], name, tier.index().written_at(own));
      index_.namespaces().leave(name);
      mark_reused(block, true);
      tier.read(own, block);
      came_from_[block] = static_cast<std::uint8_t>(source + 1);
      max_bytes -= bytes;
    }
    if (!tiers_.empty() && wanted.chained != 0 && !load.blocks.empty())
      index_.adopt(block, load.blocks.back());
    load.blocks.push_back(block);
  }
}

void leader_state::shorten(pending_load& load, std::size_t blocks) {
  for (; load.blocks.size() > blocks; load.blocks.pop_back()) {
    index_.drop(load.blocks.back());
    queue_may_move_ = true;
  }
  load.ready = std::min(load.ready, blocks);
}

bool leader_state::advance_load(pending_load& load, time_point now) {
  if (load.writing)
    return advance_placing(load, now);
  const auto& wanted = load.wanted;
  const auto is_whole = [this](block_id block) {
    return index_.state(block) == block_state::whole;
  };
  const auto is_reading = [&] {
    while (load.ready < load.blocks.size() && is_whole(load.blocks[load.ready]))
      ++load.ready;
    return std::ranges::any_of(std::span{load.blocks}.subspan(load.ready),
                               [this](block_id block) { return is_filling(block); });
  };
  const bool late = now >= load.deadline;
  const bool streaming = wanted.streaming != 0;
  // After a failed read, another tier may have the block. After a lack of room, there may be some.
  if (!is_reading() && !late &&
      (load.ready < load.blocks.size() ||
       (load.stopped_by != room::made && (load.blocks.empty() || !streaming)))) {
    shorten(load, load.ready);
    extend(load);
    if (load.blocks.size() > load.ready)
      note_use(load, use_kind::repeat);
  }
  const bool reading = is_reading();
  if (reading || std::ranges::any_of(tiers_, &slow_tier::bytes_to_read))
    load.room_deadline = now + wait_for_leases;
  const bool awaits_room =
      load.stopped_by == room::unwritten
          ? load.blocks.empty() || !streaming
          : load.stopped_by == room::held && load.blocks.empty() && now < load.room_deadline;
  const bool early = streaming && load.ready * wanted.space.block_bytes >= early_answer_bytes;
  if ((reading || awaits_room) && !late && !early) {
    load.room_deadline = now < load.room_deadline ? load.room_deadline : never;
    return false;
  }
  counters_.read_timeouts += reading && late ? 1 : 0;
  // A purge may have come since they were found whole.
  const auto whole = static_cast<std::size_t>(std::ranges::find_if_not(load.blocks, is_whole) -
                                              load.blocks.begin());
  load.more = !late && whole != 0 && whole == load.ready &&
              (reading || load.stopped_by != room::made ||
               (load.files_follow && whole == wanted.keys.size()));
  shorten(load, whole);
  if (wanted.verb == wire_verb::place)
    return advance_placing(load, now);
  answer_pin(load, now);
  return true;
}

void leader_state::answer_pin(pending_load& load, time_point now) {
  reply content{.onward = load.more ? static_cast<std::uint32_t>(load.blocks.size()) : 0};
  content.checksums.reserve(load.blocks.size() * load.wanted.part.size());
  for (const auto block : load.blocks) {
    ++hits_per_tier_[tiers_.empty() ? 0 : std::exchange(came_from_[block], 0)];
    const auto checksums = index_.checksums(block);
    for (const auto cell : load.wanted.part)
      content.checksums.push_back(checksums[cell]);
  }
  counters_.hit_blocks += load.blocks.size();
  const auto bytes = part_bytes(load.wanted, load.blocks.size());
  grant(load.client, load.call, {.blocks = std::move(load.blocks), .moved_bytes = bytes},
        std::move(content), now);
}

/// The blocks are in memory, and stay there until their target has them too.
bool leader_state::advance_placing(pending_load& load, time_point now) {
  const auto& wanted = load.wanted;
  const auto keys = std::span{wanted.keys}.first(load.blocks.size());
  auto* target = tier_named(wanted.to_tier);
  load.room_deadline = never;
  if (!std::exchange(load.writing, true)) {
    load.ready = target != nullptr ? 0 : keys.size();
    if (target != nullptr)
      target->admit({keys, wanted.parent, wanted.chained != 0}, [](block_id) { return true; });
  }
  while (load.ready < keys.size() && target->state(keys[load.ready]) == block_state::whole)
    ++load.ready;
  const bool unwritten =
      load.ready < keys.size() && target->state(keys[load.ready]) == block_state::being_stored;
  if (unwritten && now < load.deadline && !target->health().failing())
    return false;
  const auto count = load.placed + static_cast<std::uint32_t>(load.ready);
  if (!unwritten)
    answer(load.client, load.call,
           {.blocks = count, .onward = load.more && load.ready == keys.size() ? count : 0});
  else if (target->health().failing())
    refuse(load.client, load.call, target->health().problem());
  else
    refuse(load.client, load.call,
           fail(errc::timeout, "the {} tier did not write the blocks in time", target->name()));
  shorten(load, 0);
  return true;
}

void leader_state::report_damage(const client_state& holder, const request& report) {
  const auto found = holder.leases.find(report.lease);
  if (found == holder.leases.end() || report.damaged >= found->second.blocks.size())
    return;
  const auto block = found->second.blocks[report.damaged];
  if (index_.state(block) != block_state::whole)
    return;
  log(log_level::warning, "a block in the {} tier failed its checksum and was dropped",
      config_.tier_name);
  ++counters_.checksum_failures;
  // The other tiers may have copied the damage.
  remove_everywhere(index_.key_of(block));
}

} // namespace towpath::kv
