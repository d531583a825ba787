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
  const auto counts = remove(std::array{purge_record{filter}});
  flushes_.begin(false, [done = std::move(done), counts](const status& outcome) {
    if (outcome)
      return done(counts);
    done(fail(outcome.error().code, "{}; the blocks are hidden, but purge again once it is back",
              outcome.error().message));
  });
}

void purges::catch_up(std::span<const purge_record> missed) {
  for (const auto& [name, blocks] : remove(missed))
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
