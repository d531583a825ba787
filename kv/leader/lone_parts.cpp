#include <towpath/kv/leader/lone_parts.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/warnings.hpp>

namespace towpath::kv {
namespace {

// The ranks of an engine store within one step of each other.
constexpr std::chrono::seconds longest_gap{2};

// A sample shows a wrong set-up as well as all stores would.
constexpr std::size_t max_watched = 256;

} // namespace

void lone_parts::watch(block_id block, time_point now) {
  // Times are rounded, so that many stores share one wakeup.
  if (memory_.state(block) == block_state::being_stored && watched_.size() < max_watched)
    watched_.emplace_back(std::chrono::ceil<std::chrono::duration<std::int64_t, std::deci>>(
                              now.time_since_epoch() + longest_gap),
                          memory_.key_of(block));
}

void lone_parts::report_if_incomplete(block_id block) const {
  if (memory_.state(block) != block_state::being_stored || memory_.is_held(block))
    return;
  const auto& model = memory_.space_of(block).model;
  note_warning("incomplete_blocks", model,
               fmt::format("blocks of {} have the parts of only some ranks, so no load finds them; "
                           "all ranks and stages of an engine must store on the same node",
                           quote(model)));
}

void lone_parts::advance(time_point now) {
  for (; !watched_.empty() && watched_.front().first <= now; watched_.pop_front())
    report_if_incomplete(memory_.find(watched_.front().second));
}

} // namespace towpath::kv
