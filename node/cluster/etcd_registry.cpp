#include <towpath/node/cluster/etcd_registry.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/core/random.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/node/cluster/etcd_client.hpp>
#include <towpath/node/cluster/membership.hpp>

#include <atomic>
#include <condition_variable>

#include <unistd.h>

namespace towpath {
namespace {

using namespace std::chrono_literals;

// Heartbeats find a dead node, so the lease only keeps the list from growing.
constexpr duration lease_time = 10s;
constexpr duration renewal_interval = 3s;
constexpr duration retry_interval = 300ms;

// Checking a password costs the server much, and a wrong one is seldom corrected at once.
constexpr duration refusal_interval = 2s;

duration pause_after(const error& failure) {
  return failure.code == errc::unauthenticated ? refusal_interval : retry_interval;
}

constexpr std::size_t max_twins = 8;

constexpr std::string_view members_folder = "members/";
constexpr const char* purges_key = "purges";

class registry final : public etcd_registry {
public:
  registry(const curl_api& api, etcd_target target, const std::string& address,
           std::function<void(std::optional<etcd_view>)> on_view)
      : api_(api), target_(std::move(target)), key_(std::string{members_folder} + address),
        value_(fmt::format(R"({{"protocol":{},"run":"{}"}})", peer_version, random_token(8))),
        on_view_(std::move(on_view)) {
    keeper_.run([this] { keep(); });
    watcher_.run([this] { follow(); });
  }

  registry(const registry&) = delete;
  registry& operator=(const registry&) = delete;

  ~registry() override {
    wake([this] { stopping_ = true; });
    keeper_.finish();
    watcher_.finish();
  }

  void publish_purges(std::string encoded) override {
    wake([&] { unpublished_ = std::move(encoded); });
  }

private:
  template <class Change>
  void wake(Change change) {
    const std::lock_guard lock{mutex_};
    change();
    changed_.notify_all();
  }

  void keep() {
    etcd_client etcd{api_, target_, [] { return false; }};
    std::string lease;
    std::set<errc> reported;
    for (std::size_t failures = 0; !stopping_;) {
      const auto kept = keep_once(etcd, lease);
      failures = kept ? 0 : failures + 1;
      if (kept && !std::exchange(reported, {}).empty()) {
        log(log_level::info, "etcd is back");
      } else if (failures >= target_.endpoints.size() &&
                 reported.insert(kept.error().code).second) {
        log(log_level::warning, "cannot use etcd, and will keep trying: {}", kept.error().message);
        note_warning("etcd_unusable", "", kept.error().message, 1, log_level::debug);
      }
      std::unique_lock lock{mutex_};
      changed_.wait_for(lock, kept ? renewal_interval : pause_after(kept.error()), [&] {
        return stopping_ || (kept && (unlisted_ || !unpublished_.empty()));
      });
    }
    if (!lease.empty())
      static_cast<void>(etcd.revoke_lease(lease));
  }

  status keep_once(etcd_client& etcd, std::string& lease) {
    TOWPATH_TRY(alive, lease.empty() ? false : etcd.renew_lease(lease));
    if (!alive) {
      unlisted_ = true;
      TOWPATH_TRY(granted, etcd.grant_lease(lease_time));
      lease = granted;
    }
    if (unlisted_) {
      TOWPATH_TRY(revision, etcd.put(key_, value_, lease));
      listed_at_ = revision;
      unlisted_ = false;
    }
    std::unique_lock lock{mutex_};
    const auto purges = unpublished_;
    lock.unlock();
    if (purges.empty())
      return {};
    TOWPATH_CHECK(etcd.put(purges_key, purges));
    wake([&] { unpublished_ = unpublished_ == purges ? "" : unpublished_; });
    return {};
  }

  void follow() {
    etcd_client etcd{api_, target_, [this] { return stopping_.load(); }};
    for (std::size_t tries = 1; !stopping_; ++tries) {
      auto known = etcd.list();
      if (known) {
        report(*known);
        static_cast<void>(etcd.watch(*known, [&] { report(*known); }));
      } else if (tries == target_.endpoints.size()) {
        on_view_(std::nullopt);
      }
      std::unique_lock lock{mutex_};
      changed_.wait_for(lock, known ? retry_interval : pause_after(known.error()),
                        [this] { return stopping_.load(); });
    }
  }

  void report(const etcd_client::listing& known) {
    etcd_view view;
    for (const auto& [key, value] : known.values)
      if (key.starts_with(members_folder))
        view.addresses.insert(key.substr(members_folder.size()));
      else if (key == purges_key)
        view.purges = value;
    const auto own = known.values.find(key_);
    if (own == known.values.end() || is_new_twin(own->second, known.revision))
      wake([this] { unlisted_ = true; });
    on_view_(std::move(view));
  }

  /// Nodes with one address share one key, and never meet. So each watches for another's value
  /// there, and then writes its own once more, for the other to see. What is there before our first
  /// write may be from an earlier run.
  bool is_new_twin(const std::string& value, std::uint64_t revision) {
    was_listed_ = was_listed_ || value == value_ || revision >= listed_at_;
    if (!was_listed_ || value == value_ || twins_.size() >= max_twins ||
        !twins_.insert(value).second)
      return false;
    const auto address = key_.substr(members_folder.size());
    note_warning(
        "member_address", address,
        fmt::format("another node advertises the same address {} in etcd, so the two cannot "
                    "share blocks; give each an address of its own, with --listen or --advertise",
                    address));
    return true;
  }

  const curl_api& api_;
  etcd_target target_;
  std::string key_;
  std::string value_;
  std::function<void(std::optional<etcd_view>)> on_view_;
  /// These two are the watcher's.
  bool was_listed_ = false;
  std::set<std::string> twins_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> stopping_{false};
  std::atomic<bool> unlisted_{true};
  /// The revision of our latest entry.
  std::atomic<std::uint64_t> listed_at_{UINT64_MAX};
  std::string unpublished_;
  reserved_thread keeper_{"towpath-etcd"};
  reserved_thread watcher_{"towpath-etcd"};
};

} // namespace

status etcd_registry::check(const etcd_target& target) {
  for (const auto& file : {target.ca_file, target.certificate_file, target.key_file})
    if (!file.empty() && ::access(file.c_str(), R_OK) != 0)
      return fail_errno(errc::invalid_argument, "cannot read {} for etcd", file);
  if (!target.user.empty())
    TOWPATH_CHECK(etcd_password(target));
  else if (!target.password_file.empty())
    return fail(errc::invalid_argument, "etcd_password_file needs etcd_user");
  const auto& api = load_curl();
  return api ? status{} : about("joining through etcd", api.error());
}

std::unique_ptr<etcd_registry>
etcd_registry::start(const etcd_target& target, const std::string& address,
                     std::function<void(std::optional<etcd_view>)> on_view) {
  return std::make_unique<registry>(*load_curl(), target, address, std::move(on_view));
}

} // namespace towpath
