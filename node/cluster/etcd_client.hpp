#pragma once

#include <towpath/core/time.hpp>
#include <towpath/node/cluster/join_target.hpp>
#include <towpath/transports/net/curl.hpp>

#include <functional>
#include <map>
#include <memory>

namespace towpath {

/// From the target's file, which is read anew each time, or else from the environment.
result<std::string> etcd_password(const etcd_target& target);

/// etcd's version 3 API, through its JSON gateway. After a failure it turns to the next server. It
/// logs in whenever the server does not take its token. It is for one thread, and its calls block.
class etcd_client {
public:
  /// A call that `stopped` cuts short fails within a second.
  etcd_client(const curl_api& api, etcd_target target, std::function<bool()> stopped);

  result<std::string> grant_lease(duration time_to_live);

  /// False if the lease has expired.
  result<bool> renew_lease(const std::string& lease);
  status revoke_lease(const std::string& lease);

  /// An empty `lease` is none. Returns the revision that it made.
  result<std::uint64_t> put(const std::string& key, const std::string& value,
                            const std::string& lease = {});

  struct listing {
    /// By their keys, without the prefix.
    std::map<std::string, std::string> values;
    std::uint64_t revision = 0;
  };

  /// All keys under the target's prefix.
  result<listing> list();

  /// Keeps `known` up to date, and calls `on_change` after each change. It succeeds when the keys
  /// must be listed again: after a compaction has outrun it, or after a while in any case, since a
  /// server that is cut off from the others would leave a watch silent.
  status watch(listing& known, const std::function<void()>& on_change);

private:
  using line_handler = std::function<bool(std::string_view line)>;

  result<std::string> call(const char* path, const std::string& body);
  result<std::string> call_once(const char* path, const std::string& body);
  status log_in();
  status post(const char* path, const std::string& body, duration timeout,
              const line_handler& on_line);

  const curl_api& api_;
  etcd_target target_;
  std::function<bool()> stopped_;
  std::shared_ptr<CURL> handle_;
  std::size_t server_ = 0;
  /// Nothing before the first login, and empty if the server has authentication off.
  std::optional<std::string> token_;
};

} // namespace towpath
