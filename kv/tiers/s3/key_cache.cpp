#include <towpath/kv/tiers/s3/key_cache.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/core/warnings.hpp>

namespace towpath::kv::s3 {
namespace {

using namespace std::chrono_literals;

constexpr wall_time::duration longest_lead = 10min;
constexpr wall_time::duration longest_pause = 1min;
constexpr duration search_interval = 250ms;
constexpr duration longest_search = 1min;
constexpr duration stop_check_interval = 50ms;

wall_time wall_now() {
  return std::chrono::floor<wall_time::duration>(std::chrono::system_clock::now());
}

} // namespace

result<access_keys> key_cache::get(const target& where, const std::function<bool()>& stopped) {
  std::unique_lock lock{mutex_};
  const auto may_work = [this] {
    return keys_ && !was_refused_ && wall_now() < keys_->expires_at.value_or(wall_time::max());
  };
  if (!is_renewing_ && (!may_work() || wall_now() >= renew_at_) &&
      steady_clock::now() >= next_search_at_) {
    searcher_->post([this, where] { search(where); });
    is_renewing_ = true;
  }
  while (is_renewing_ && !may_work()) {
    if (stopped())
      return fail(errc::timeout, "the source of the S3 keys has not answered in time");
    renewed_.wait_for(lock, stop_check_interval);
  }
  // Only the server knows whether keys still work, since our clock may be wrong.
  if (keys_ && (may_work() || !failure_))
    return *keys_;
  return failure_.value_or(error{});
}

void key_cache::search(const target& where) {
  const auto stopped = [this, deadline = steady_clock::now() + longest_search] {
    return is_closing_ || steady_clock::now() >= deadline;
  };
  keep(guarded([&] { return find_keys(where, stopped); }));
}

void key_cache::keep(result<access_keys> found) {
  const std::lock_guard lock{mutex_};
  is_renewing_ = false;
  renewed_.notify_all();
  next_search_at_ = steady_clock::now() + search_interval;
  if (!found && keys_ && keys_->expires_at && !is_closing_)
    note_warning("keys_not_renewed", "s3",
                 "the S3 keys were not renewed, which is tried again: " + found.error().message);
  failure_ = found ? std::nullopt : std::optional{found.error()};
  if (found)
    keys_ = std::move(*found);
  // If nothing better turns up, the old keys get another try: the refusal may have passed.
  was_refused_ = false;
  renew_at_ = wall_time::max();
  if (!keys_ || !keys_->expires_at)
    return;
  const auto now = wall_now();
  const auto half = (*keys_->expires_at - now) / 2;
  renew_at_ = failure_ ? now + std::min(half, longest_pause)
                       : *keys_->expires_at - std::min(half, longest_lead);
}

void key_cache::on_refused(const access_keys& used) {
  const std::lock_guard lock{mutex_};
  was_refused_ = was_refused_ || keys_ == used;
}

} // namespace towpath::kv::s3
