#include <towpath/kv/leader/purges.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>

#include <algorithm>
#include <array>

namespace towpath::kv {

constexpr std::size_t remembered_purges = 64;

void purges::begin(const purge_filter& filter, callback done) {
  ++count_;
  recent_.push_front(filter);
  recent_.resize(std::min(recent_.size(), remembered_purges));
  auto counts = remove(std::array{purge_record{filter}});
  flushes_.begin(filter, [done = std::move(done), counts](
                             const status& outcome, std::span<const std::uint64_t> others) mutable {
    if (!outcome)
      return done(fail(outcome.error().code,
                       "{}; the blocks are hidden, but purge again once it is back",
                       outcome.error().message));
    for (std::size_t at = 0; at < others.size(); ++at)
      counts[at + 1].blocks += others[at];
    done(counts);
  });
}

void purges::catch_up(const missed_purges& missed) {
  auto records = missed.repeated;
  records.insert(records.end(), missed.fresh.begin(), missed.fresh.end());
  auto counts = remove(records);
  auto& memory = tiers_.memory();
  for (std::size_t at = 0; at < tiers_.slow().size(); ++at) {
    auto& tier = tiers_.slow()[at];
    for (const auto& key : tier.purge_undated(missed.fresh)) {
      memory.remove(memory.find(key));
      ++counts[at + 1].blocks;
    }
    if (missed.unknown_until && tier.source() == kv_source::disk)
      counts[at + 1].blocks += tier.purge(std::array{purge_record{{}, *missed.unknown_until}});
  }
  if (missed.unknown_until)
    for (const auto block : memory.find_purged(std::array{purge_record{{}, *missed.unknown_until}}))
      memory.remove(block);
  for (const auto& [name, blocks] : counts)
    if (blocks != 0)
      log(log_level::info, "a purge that this node missed took {} blocks from {}", blocks, name);
}

purge_counts purges::remove(std::span<const purge_record> records) {
  auto& memory = tiers_.memory();
  purge_counts counts{{tiers_.memory_name()}};
  for (const auto block : memory.find_purged(records)) {
    counts[0].blocks += memory.state(block) == block_state::whole ? 1 : 0;
    memory.remove(block);
  }
  for (auto& tier : tiers_.slow())
    counts.push_back({tier.name(), tier.purge(records)});
  tiers_.signal_room();
  return counts;
}

bool purges::has_hit(const allocate_request& wanted) const {
  const auto since = wanted.round == call_round::first ? 0 : count_ - wanted.purges;
  return since > recent_.size() ||
         std::any_of(recent_.begin(), recent_.begin() + static_cast<std::ptrdiff_t>(since),
                     [&wanted](const auto& filter) { return matches(filter, wanted.space); });
}

} // namespace towpath::kv
