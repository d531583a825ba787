#include <towpath/kv/leader/load_queue.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

// A client that copies this much while the rest is read keeps both busy.
constexpr std::uint64_t early_answer_bytes = 16 * mib;

// How long a load that has nothing yet waits for others' leases, after the last sign of progress.
constexpr auto wait_for_leases = std::chrono::milliseconds{500};

} // namespace

lookup_reply load_queue::lookup(const lookup_request& wanted) {
  lookup_reply content;
  bool worth_reading = false;
  for (const auto block : tiers_.memory().find_all(wanted.keys)) {
    const auto& key = wanted.keys[content.blocks];
    if (tiers_.memory().state(block) != block_state::whole) {
      const auto source = tiers_.source_of(key);
      if (source == tiers_.slow().size())
        break;
      // What a GPU will read from a file is better left there.
      worth_reading = worth_reading || !tiers_.slow()[source].is_read_directly();
    }
    ++content.blocks;
    content.states.push_back(tiers_.place_of(key, block));
  }
  if (worth_reading)
    prefetch(wanted.keys, wanted.chained != 0);
  return content;
}

std::size_t load_queue::count_leading(std::span<const block_key> keys) const {
  std::size_t count = 0;
  for (const auto block : tiers_.memory().find_all(keys)) {
    if (tiers_.state_of(keys[count], block) != block_state::whole)
      break;
    ++count;
  }
  return count;
}

void load_queue::prefetch(std::vector<block_key> keys, bool chained) {
  auto allowed = config_.capacity / 2;
  for (const auto& tier : tiers_.slow())
    allowed -= std::min(allowed, tier.bytes_to_read());
  pending_load load{
      .wanted = {.keys = std::move(keys), .chained = static_cast<std::uint8_t>(chained)}};
  extend(load, allowed);
  shorten(load, 0);
}

status load_queue::pin(call_id call, pin_request wanted, std::uint32_t promised,
                       time_point deadline, time_point now) {
  TOWPATH_CHECK(tiers_.check_name(wanted.from_tier));
  TOWPATH_CHECK(leases_.admit(call.client, wanted.keys.size()));
  if (wanted.round == call_round::first)
    counters_.requested_blocks += wanted.keys.size();
  const auto kind = kind_of_use(wanted);
  block_request& blocks = wanted;
  pending_load load{.aim = goal::pin,
                    .call = call,
                    .wanted = std::move(blocks),
                    .from_tier = std::move(wanted.from_tier),
                    .streaming = wanted.streaming != 0,
                    .deadline = deadline,
                    .promised = promised};
  if (wanted.reads_files == 0 || !answer_with_files(load, kind))
    start(std::move(load), kind, now);
  return {};
}

status load_queue::place(call_id call, place_request wanted, time_point deadline, time_point now) {
  TOWPATH_CHECK(tiers_.check_name(wanted.from_tier));
  TOWPATH_CHECK(tiers_.check_name(wanted.to_tier));
  block_request& blocks = wanted;
  const auto first = std::ranges::find_if(blocks.keys, [&](const block_key& key) {
    return !tiers_.is_in(wanted.to_tier, key) || !tiers_.is_in(wanted.from_tier, key);
  });
  const auto placed = static_cast<std::uint32_t>(first - blocks.keys.begin());
  if (placed != 0 && blocks.chained != 0)
    blocks.parent = {*std::prev(first)};
  blocks.keys.erase(blocks.keys.begin(), first);
  start({.aim = goal::place,
         .call = call,
         .wanted = std::move(blocks),
         .from_tier = std::move(wanted.from_tier),
         .to_tier = std::move(wanted.to_tier),
         .deadline = deadline,
         .placed = placed},
        use_kind::repeat, now);
  return {};
}

void load_queue::start(pending_load load, use_kind kind, time_point now) {
  extend(load);
  note_use(load, kind);
  load.room_deadline = now + wait_for_leases;
  if (advance(load, now))
    return;
  if (has_room_for(waiting_, load.wanted.keys.size()))
    return waiting_.push_back(std::move(load));
  // The queue is full, so the load gets what is there now.
  load.deadline = now;
  advance(load, now);
}

bool load_queue::contains(call_id call) const {
  return std::ranges::find(waiting_, call, &pending_load::call) != waiting_.end();
}

void load_queue::cancel(call_filter calls) {
  waiting_.remove_if([&](pending_load& load) {
    if (!calls.matches(load.call))
      return false;
    shorten(load, 0);
    return true;
  });
}

void load_queue::stop_waiting(time_point now) {
  for (auto& load : waiting_)
    load.deadline = now;
}

void load_queue::serve(time_point now) {
  waiting_.remove_if([&](pending_load& load) { return advance(load, now); });
}

bool load_queue::waits_for_writes() const {
  return std::ranges::any_of(waiting_, [](const pending_load& load) {
    return load.stopped_by == room::unwritten && load.ready == load.blocks.size();
  });
}

/// The tier whose file the client should read this block from, if any.
const slow_tier* load_queue::direct_source(const pending_load& load, const block_key& key) const {
  const auto source = tiers_.source_of(key, load.from_tier);
  if (source == tiers_.slow().size() || !tiers_.slow()[source].is_read_directly() ||
      tiers_.memory().state(tiers_.memory().find(key)) != block_state::absent)
    return nullptr;
  const auto& tier = tiers_.slow()[source];
  return tier.index().fits(tier.index().find(key), load.wanted.space) ? &tier : nullptr;
}

/// Answers a load whose first blocks the client can read from files. Any other load is only cut
/// short before the first such block.
bool load_queue::answer_with_files(pending_load& load, use_kind kind) {
  auto& wanted = load.wanted;
  if (config_.paths[path_and_channel_of(load.call.client).first] != "shm" ||
      wanted.part.size() != wanted.space.cells)
    return false;
  const auto is_direct = [&](const block_key& key) { return direct_source(load, key) != nullptr; };
  if (const auto first = std::ranges::find_if(wanted.keys, is_direct);
      first != wanted.keys.begin()) {
    load.files_follow = first != wanted.keys.end();
    wanted.keys.erase(first, wanted.keys.end());
    return false;
  }
  pin_reply content{.promised = load.promised};
  for (const auto& key : wanted.keys) {
    const auto* tier = direct_source(load, key);
    if (tier == nullptr || !tier->locate(key, content))
      break;
    ++content.blocks;
    tiers_.count_direct_hit(tiers_.source_of(key, load.from_tier));
  }
  if (content.blocks == 0)
    return false;
  content.onward = content.blocks < wanted.keys.size() ? content.blocks : 0;
  note_use(load, kind);
  out_.answer(load.call, std::move(content));
  return true;
}

void load_queue::note_use(const pending_load& load, use_kind kind) {
  auto blocks = load.blocks;
  blocks.resize(load.wanted.keys.size());
  tiers_.use({kind, load.wanted.keys, blocks});
  if (tiers_.slow().empty() || load.aim != goal::pin)
    return;
  for (const auto block : load.blocks)
    if (kind == use_kind::load)
      tiers_.mark_reused(block);
  tiers_.write_behind(load.wanted, kind);
}

/// Holds further blocks of the leading run, and has those read that memory lacks.
void load_queue::extend(pending_load& load, std::uint64_t max_bytes) {
  auto& memory = tiers_.memory();
  const auto& wanted = load.wanted;
  const bool only_memory = load.from_tier == config_.tier_name;
  const auto fits = [&](const prefix_index& index, block_id block) {
    return load.aim == goal::prefetch || index.fits(block, wanted.space);
  };
  const auto keys = std::span{wanted.keys}.subspan(load.blocks.size());
  const auto found = memory.find_all(keys);
  bool evicted = false;
  load.stopped_by = room::made;
  for (std::size_t at = 0; at < keys.size(); ++at) {
    auto block = evicted ? memory.find(keys[at]) : found[at];
    if (!load.from_tier.empty() && !tiers_.is_in(load.from_tier, keys[at]))
      return;
    if ((memory.state(block) == block_state::whole || tiers_.is_filling(block)) &&
        fits(memory, block)) {
      memory.hold(block);
    } else {
      const auto source =
          only_memory ? tiers_.slow().size() : tiers_.source_of(keys[at], load.from_tier);
      if (source == tiers_.slow().size() || memory.is_held(block))
        return;
      const auto& tier = tiers_.slow()[source];
      const auto own = tier.index().find(keys[at]);
      const auto bytes = footprint(tier.index().space_of(own).block_bytes);
      if (!fits(tier.index(), own) || bytes > std::min(max_bytes, memory.capacity()))
        return;
      // What some ranks have stored of it is no use.
      memory.remove(block);
      evicted = true;
      if (load.stopped_by = tiers_.make_room(tier.index().space_of(own), bytes, true);
          load.stopped_by != room::made)
        return;
      block = tiers_.promote(keys[at], source, own);
      max_bytes -= bytes;
    }
    if (!tiers_.slow().empty() && wanted.chained != 0 && !load.blocks.empty())
      memory.adopt(block, load.blocks.back());
    load.blocks.push_back(block);
  }
}

void load_queue::shorten(pending_load& load, std::size_t blocks) {
  for (; load.blocks.size() > blocks; load.blocks.pop_back()) {
    tiers_.memory().drop(load.blocks.back());
    tiers_.signal_room();
  }
  load.ready = std::min(load.ready, blocks);
}

bool load_queue::advance(pending_load& load, time_point now) {
  if (load.writing)
    return advance_placing(load, now);
  const auto& wanted = load.wanted;
  const auto is_whole = [this](block_id block) {
    return tiers_.memory().state(block) == block_state::whole;
  };
  const auto is_reading = [&] {
    while (load.ready < load.blocks.size() && is_whole(load.blocks[load.ready]))
      ++load.ready;
    return std::ranges::any_of(std::span{load.blocks}.subspan(load.ready),
                               [this](block_id block) { return tiers_.is_filling(block); });
  };
  const bool late = now >= load.deadline;
  // After a failed read, another tier may have the block. After a lack of room, there may be some.
  if (!is_reading() && !late &&
      (load.ready < load.blocks.size() ||
       (load.stopped_by != room::made && (load.blocks.empty() || !load.streaming)))) {
    shorten(load, load.ready);
    extend(load);
    if (load.blocks.size() > load.ready)
      note_use(load, use_kind::repeat);
  }
  const bool reading = is_reading();
  if (reading || std::ranges::any_of(tiers_.slow(), &slow_tier::bytes_to_read))
    load.room_deadline = now + wait_for_leases;
  const bool awaits_room =
      load.stopped_by == room::unwritten
          ? load.blocks.empty() || !load.streaming
          : load.stopped_by == room::held && load.blocks.empty() && now < load.room_deadline;
  const bool early = load.streaming && load.ready * wanted.space.block_bytes >= early_answer_bytes;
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
  if (load.aim == goal::place)
    return advance_placing(load, now);
  answer_pin(load, now);
  return true;
}

void load_queue::answer_pin(pending_load& load, time_point now) {
  pin_reply content{.onward = load.more ? static_cast<std::uint32_t>(load.blocks.size()) : 0,
                    .promised = load.promised};
  content.checksums.reserve(load.blocks.size() * load.wanted.part.size());
  for (const auto block : load.blocks) {
    tiers_.count_hit(block);
    const auto checksums = tiers_.memory().checksums(block);
    for (const auto cell : load.wanted.part)
      content.checksums.push_back(checksums[cell]);
  }
  leases_.grant_pin(load.call, load.wanted, std::move(load.blocks), std::move(content), now);
}

/// The blocks are in memory, and stay there until their target has them too.
bool load_queue::advance_placing(pending_load& load, time_point now) {
  const auto& wanted = load.wanted;
  const auto keys = std::span{wanted.keys}.first(load.blocks.size());
  auto* target = tiers_.named(load.to_tier);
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
    out_.answer(
        load.call,
        place_reply{.blocks = count, .onward = load.more && load.ready == keys.size() ? count : 0});
  else if (target->health().failing())
    out_.answer(load.call, target->health().problem());
  else
    out_.answer(load.call, fail(errc::timeout, "the {} tier did not write the blocks in time",
                                target->name()));
  shorten(load, 0);
  return true;
}

time_point load_queue::next_wakeup() const {
  auto next = never;
  for (const auto& load : waiting_)
    next = std::min({next, load.deadline, load.room_deadline});
  return next;
}

status load_queue::audit(std::map<block_id, std::uint32_t>& holds) const {
  for (const auto& load : waiting_)
    for (const auto block : load.blocks)
      ++holds[block];
  if (waiting_.size() > max_waiting_calls)
    return fail(errc::internal, "the queue of loads is over its limit");
  return {};
}

} // namespace towpath::kv
