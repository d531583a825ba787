#include <towpath/actors/liveness.hpp>

namespace towpath {

void liveness::watch(holder_id holder, time_point now) {
  if (missed_checks_.empty())
    next_check_ = now + interval_;
  missed_checks_.try_emplace(holder, 0);
}

void liveness::heard_from(holder_id holder) {
  if (const auto found = missed_checks_.find(holder); found != missed_checks_.end())
    found->second = 0;
}

std::vector<holder_id> liveness::advance(time_point now) {
  std::vector<holder_id> hung;
  if (now < next_check())
    return hung;
  next_check_ = now + interval_;
  for (auto& [holder, missed] : missed_checks_)
    if (++missed > checks_per_timeout)
      hung.push_back(holder);
  for (const auto holder : hung)
    forget(holder);
  return hung;
}

} // namespace towpath
