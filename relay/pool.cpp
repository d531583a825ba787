#include <towpath/relay/pool.hpp>

#include <towpath/relay/protocol.hpp>

namespace towpath::detail::relay {
namespace {

// The relay is the ledger's only holder, and keeps the deadlines itself.
constexpr holder_id self{};
constexpr time_point whenever{};

} // namespace

pool::pool(std::shared_ptr<arena> memory, std::uint64_t capacity)
    : memory_(std::move(memory)), capacity_(capacity), ledger_({.kind = credit_kind::ranges,
                                                                .capacity = capacity_,
                                                                .unit = pool_alignment,
                                                                .queue_limit = SIZE_MAX}) {}

void pool::acquire(std::uint64_t tag, std::uint64_t size, std::function<void(pool_share)> then) {
  tags_.emplace(ledger_.acquire({.holder = self, .size = size, .tag = tag}, whenever), tag);
  waiting_.emplace(tag, std::move(then));
}

void pool::cancel(std::uint64_t tag) {
  if (waiting_.erase(tag) != 0)
    ledger_.cancel(self, tag, whenever);
}

void pool::settle() {
  for (bool changed = !dropped_->empty() || !tags_.empty(); changed;) {
    for (const auto lease : std::exchange(*dropped_, {}))
      static_cast<void>(ledger_.release(self, lease, whenever));
    const auto decisions = ledger_.take_decisions();
    changed = !decisions.empty();
    for (const auto& [lease, outcome] : decisions) {
      const auto waiter = waiting_.extract(tags_.extract(lease).mapped());
      if (!outcome)
        continue;
      pool_share share{new range{outcome->position, outcome->size},
                       [dropped = dropped_, lease = lease](const range* ended) {
                         dropped->push_back(lease);
                         delete ended;
                       }};
      if (!waiter.empty())
        waiter.mapped()(std::move(share));
    }
  }
}

} // namespace towpath::detail::relay
