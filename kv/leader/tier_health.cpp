#include <towpath/kv/leader/tier_health.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

using namespace std::chrono_literals;

constexpr duration min_backoff = 100ms;
constexpr duration max_backoff = 2s;

// A tier slower than this uses up the time that stores wait for it, and its blocks are evicted
// unwritten.
constexpr double min_bytes_per_second = 64 * mib;

} // namespace

tier_health::tier_health(std::string name, duration max_wait)
    : name_(std::move(name)), max_wait_(max_wait), wait_budget_(max_wait),
      backoff_(min_backoff, max_backoff) {}

void tier_health::on_answer() {
  recover(true, failing_);
}

void tier_health::on_written(std::uint64_t bytes) {
  const std::chrono::duration<double> earned{static_cast<double>(bytes) / min_bytes_per_second};
  wait_budget_ = std::min(max_wait_, wait_budget_ + std::chrono::ceil<duration>(earned));
  backoff_.reset();
  recover(true, false);
}

void tier_health::on_failure(const error& cause, bool readable, time_point now) {
  problem_ = about("the " + name_ + " tier", cause);
  if (!failing())
    log(log_level::warning, "{}; it is passed over until it works again", problem_.message);
  // Orders that fail together count once.
  if (now >= retry_at_)
    retry_at_ = now + backoff_.next();
  failing_ = failing_ || readable;
  readable_ = readable_ && readable;
}

void tier_health::recover(bool readable, bool failing) {
  const bool failed = this->failing();
  readable_ = readable;
  failing_ = failing;
  if (failed && !this->failing())
    log(log_level::info, "the {} tier is in use again", name_);
}

void tier_health::set_awaited(bool awaited, time_point now) {
  if (awaited_since_ != never)
    wait_budget_ = std::max(wait_budget_ - (now - awaited_since_), duration{});
  awaited_since_ = awaited ? now : never;
}

time_point tier_health::wait_ends() const {
  return awaited_since_ == never || !is_worth_waiting_for() ? never : awaited_since_ + wait_budget_;
}

} // namespace towpath::kv
