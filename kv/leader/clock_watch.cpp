#include <towpath/kv/leader/clock_watch.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>

namespace towpath::kv {

bool clock_watch::look(time_point now) {
  using std::chrono::milliseconds;
  const auto reading = config_.wall_clock();
  const auto before = std::exchange(last_reading_, reading);
  const auto passed = now - std::exchange(read_at_, now);
  if (reading >= before)
    return false;
  const auto step = before - reading + std::chrono::floor<milliseconds>(passed);
  steps_ += step;
  const auto corrected = [&](wall_time time) {
    return time > reading ? std::min(time - step, reading) : time;
  };
  tiers_.memory().correct_times(corrected);
  for (auto& tier : tiers_.slow())
    tier.correct_times(corrected);
  if (step > std::chrono::seconds{1})
    note_warning("clock_set_back", {},
                 fmt::format("the clock was set back by {}; the times of blocks and purges that "
                             "lay in the future were corrected",
                             format_duration(std::chrono::round<std::chrono::seconds>(step))));
  return true;
}

} // namespace towpath::kv
