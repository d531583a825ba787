#pragma once

#include <towpath/core/executor.hpp>
#include <towpath/kv/tiers/s3/key_sources.hpp>

#include <atomic>
#include <condition_variable>
#include <mutex>

namespace towpath::kv::s3 {

/// The keys of one client. A request that finds them near their end has them renewed on another
/// thread, and goes on with the old ones. Thread-safe.
class key_cache {
public:
  key_cache() = default;
  key_cache(const key_cache&) = delete;
  key_cache& operator=(const key_cache&) = delete;
  ~key_cache() { is_closing_ = true; }

  /// Waits only if there are no keys that may work, and no longer than until `stopped`.
  result<access_keys> get(const target& where, const std::function<bool()>& stopped);

  /// The server has refused `used`, so the next `get` looks for others unless it has them already.
  void on_refused(const access_keys& used);

private:
  void search(const target& where);
  void keep(result<access_keys> found);

  std::mutex mutex_;
  std::condition_variable renewed_;
  bool is_renewing_ = false;
  std::optional<access_keys> keys_;
  /// Why the last search failed, if it did.
  std::optional<error> failure_;
  // The keys end by the wall clock, which goes on while a machine is suspended.
  wall_time renew_at_;
  bool was_refused_ = false;
  /// Many requests that fail together must not become as many searches.
  time_point next_search_at_;
  std::atomic<bool> is_closing_{false};
  /// It is last, so that its job ends before the rest does.
  std::shared_ptr<executor> searcher_ = make_thread_executor();
};

} // namespace towpath::kv::s3
