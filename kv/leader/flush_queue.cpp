#include <towpath/kv/leader/flush_queue.hpp>

namespace towpath::kv {

void flush_queue::begin(bool writes, callback done, std::optional<call_id> call) {
  auto& added = waiting_.emplace_back(flush{std::move(done), call});
  for (auto& tier : tiers_.slow())
    added.numbers.push_back(tier.begin_flush(writes));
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
    for (std::size_t at = 0; at < tiers.size() && each.done; ++at) {
      const auto outcome = tiers[at].flush_outcome(each.numbers[at]);
      if (!outcome)
        return false;
      first_failure = first_failure ? *outcome : first_failure;
    }
    for (std::size_t at = 0; at < tiers.size(); ++at)
      tiers[at].end_flush(each.numbers[at]);
    if (each.done)
      each.done(first_failure);
    return true;
  });
}

} // namespace towpath::kv
