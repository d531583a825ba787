#pragma once

#include <towpath/kv/storage_settings.hpp>
#include <towpath/transports/net/address.hpp>

namespace towpath::kv::s3 {

/// Where the objects are, once the settings, the AWS variables and the AWS files are put together.
struct target {
  /// Such as "https://host/bucket" or "https://bucket.host", with no slash at the end.
  std::string bucket_url;
  /// Empty, or ending in a slash.
  std::string prefix;
  std::string region;
  std::string profile;
  /// Empty means the system's authorities.
  std::string ca_bundle;
  std::string bucket;
  /// Empty means Amazon's for the region.
  std::string endpoint;
  /// Whether the bucket is in the host's name.
  bool is_virtual = false;

  /// Also sets `bucket_url`, which follows from the region and the three above.
  void set_region(std::string name);
};

/// Checks all that needs no I/O. No message repeats a URL that may hold a secret.
status check_settings(const s3_settings& settings);

result<target> find_target(const s3_settings& settings);

status check_region(const std::string& region);

/// Returns it with no slash at the end.
result<std::string> check_endpoint(std::string_view url);

/// For a URL that `check_endpoint` has returned.
host_port host_of(std::string_view url);

/// As SigV4 wants it: all but the unreserved characters, and slashes unless `keep_slashes`.
std::string percent_encode(std::string_view text, bool keep_slashes);

} // namespace towpath::kv::s3
