#pragma once

#include <towpath/kv/storage_settings.hpp>

namespace towpath::kv::s3 {

/// Where the objects are, once the settings, the AWS variables and the AWS files are put together.
struct target {
  /// Such as "https://host/bucket" or "https://bucket.host", with no slash at the end.
  std::string bucket_url;
  /// Empty, or ending in a slash.
  std::string prefix;
  std::string region;
  std::string profile;
};

/// Never to be printed.
struct access_keys {
  std::string id;
  std::string secret;
  std::string session_token;

  bool operator==(const access_keys&) const = default;
};

/// Checks all that needs no I/O. No message repeats a URL that may hold a secret.
status check_settings(const s3_settings& settings);

result<target> find_target(const s3_settings& settings);

/// From the AWS variables, or else the credentials file or the configuration file. No metadata
/// service is ever asked.
result<access_keys> find_keys(const std::string& profile);

/// As SigV4 wants it: all but the unreserved characters, and slashes unless `keep_slashes`.
std::string percent_encode(std::string_view text, bool keep_slashes);

} // namespace towpath::kv::s3
