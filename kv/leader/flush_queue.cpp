#include <towpath/kv/leader/flush_queue.hpp>

namespace towpath::kv {

void flush_queue::begin(const std::optional<purge_filter>& purge, callback done,
                        std::optional<call_id> call) {
  auto& added = waiting_.emplace_back(flush{std::move(done), call});
  for (auto& tier : tiers_.slow())
    added.numbers.push_back(tier.begin_flush(purge));
}

void flush_queue::cancel(call_filter calls) {
  for (auto& each : waiting_)
    if (each.call && calls.matches(*each.call))
      each.done = nullptr;
}

void flush_queue::settle() {
  auto& tiers = tiers_.slow();
  waiting_.remove_if([&tiers](const flush& each) {
    status first_failure;
    std::vector<std::uint64_t> purged;
    for (std::size_t at = 0; at < tiers.size() && each.done; ++at) {
      const auto outcome = tiers[at].flush_outcome(each.numbers[at]);
      if (!outcome)
        return false;
      if (first_failure && !*outcome)
        first_failure = outcome->error();
      purged.push_back(*outcome ? **outcome : 0);
    }
    for (std::size_t at = 0; at < tiers.size(); ++at)
      tiers[at].end_flush(each.numbers[at]);
    if (each.done)
      each.done(first_failure, purged);
    return true;
  });
}

} // namespace towpath::kv
