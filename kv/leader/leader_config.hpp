#pragma once

#include <towpath/core/ids.hpp>
#include <towpath/core/time.hpp>
#include <towpath/kv/limits.hpp>
#include <towpath/kv/tier_quotas.hpp>

#include <functional>
#include <string>
#include <vector>

namespace towpath::kv {

struct leader_config {
  std::string tier_name;
  std::uint64_t capacity = 0;
  /// The most that one client may hold for writing, and so the most that its hanging can cost.
  std::uint64_t client_write_limit = UINT64_MAX;
  duration lease_timeout = std::chrono::seconds{3};
  std::function<wall_time()> wall_clock = [] {
    return std::chrono::floor<std::chrono::milliseconds>(std::chrono::system_clock::now());
  };
  /// Zero means that blocks never expire.
  duration ttl{};
  incarnation self{};
  std::string address;
  /// The transports that clients come by.
  std::vector<std::string> paths{"shm"};
  tier_quotas quotas{};
  /// Only the simulator has another, so that its small tiers take several slices too.
  std::size_t slice = blocks_per_slice;
};

/// The leader tells its transports' channels apart by the top byte.
constexpr channel_id client_on(std::size_t path, channel_id channel) {
  return channel_id{path << 56U | static_cast<std::uint64_t>(channel)};
}

constexpr std::pair<std::size_t, channel_id> path_and_channel_of(channel_id client) {
  const auto bits = static_cast<std::uint64_t>(client);
  return {bits >> 56U, channel_id{bits << 8U >> 8U}};
}

} // namespace towpath::kv
