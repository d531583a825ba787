#pragma once

#include <towpath/kv/tiers/s3/s3_target.hpp>

#include <functional>

namespace towpath::kv::s3 {

/// Never to be printed.
struct access_keys {
  std::string id;
  std::string secret;
  std::string session_token;
  /// Nothing for keys that last.
  std::optional<wall_time> expires_at;

  bool operator==(const access_keys&) const = default;
};

/// From the first source that is set up, in the order of Amazon's own tools. It may run a program
/// or ask a service, until `stopped`. The machine's metadata service is never asked.
///
/// It fails with `invalid_argument` or `unauthenticated` unless trying again may help.
result<access_keys> find_keys(const target& where, const std::function<bool()>& stopped);

} // namespace towpath::kv::s3
