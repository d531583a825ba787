#pragma once

#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

// docs/kv-tiers.md describes each setting.
namespace towpath {

/// One tier below memory, of any kind that has been registered.
struct tier_settings {
  /// The name that it was registered under.
  std::string name;
  /// The most bytes that it holds.
  std::uint64_t size = 0;
  /// The tier's own settings, which the node passes on unread.
  std::map<std::string, std::string> settings;
  /// The longest that stores wait for it once it has stopped making progress. Zero never waits.
  duration wait{};
  /// Keeps blocks that were seen only once out of it.
  bool only_reused = false;
};

struct disk_settings {
  /// None means no disk tier.
  std::vector<std::string> directories;
  /// For all directories together.
  std::uint64_t size = 0;
  /// Keeps blocks that were seen only once off the disk.
  bool only_reused = false;
  /// The longest that stores wait for a disk that has stopped making progress.
  duration wait = std::chrono::milliseconds{500};
  /// Each is also given up by itself where the system lacks it.
  bool io_uring = true;
  bool direct = true;
  /// "auto", or "gds" or "gds_mt" for GPUDirect Storage on one thread or several.
  std::string io = "auto";
};

struct s3_settings {
  /// s3://BUCKET/PREFIX or http(s)://HOST/BUCKET/PREFIX. Empty means no S3 tier.
  std::string url;
  std::uint64_t size = std::uint64_t{100} << 30U;
  /// Each of these three, if empty, comes from the usual AWS variables and files.
  std::string endpoint;
  std::string region;
  std::string profile;
  /// Dealt round-robin by `worker_id`. It overrides `endpoint` and the URL's host.
  std::optional<std::vector<std::string>> endpoints;
  std::uint32_t worker_id = 0;
  /// "virtual" puts the bucket in the host's name, and "path" after it. "auto" takes the first only
  /// for Amazon. Empty means as the AWS files say.
  std::string addressing_style{};
};

} // namespace towpath
