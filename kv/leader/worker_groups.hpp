#pragma once

#include <towpath/core/time.hpp>
#include <towpath/kv/leader/outbox.hpp>
#include <towpath/messages/cache_stats.hpp>

#include <map>

namespace towpath::kv {

/// Starts the ranks of an engine together. A `join` is answered once every rank of its group has
/// joined, and an `acknowledge` once every rank has acknowledged that.
class worker_groups {
public:
  explicit worker_groups(outbox& out) : out_(out) {}

  /// These answer now or later, unless they fail.
  status join(call_id call, const join_request& wanted, time_point deadline);
  status acknowledge(call_id call, const acknowledge_request& wanted, time_point deadline);

  /// Another worker may then take its rank.
  void leave(channel_id client);

  void advance(time_point now);
  time_point next_wakeup() const;

  std::vector<group_stats> stats() const;

private:
  struct member {
    channel_id client;
    bool acknowledged = false;
    /// The request that waits for the others.
    std::optional<std::uint64_t> call;
    time_point deadline;
  };

  struct group {
    std::uint32_t world_size;
    block_space space;
    std::map<std::uint32_t, member> members;

    std::size_t acknowledged() const;
  };

  void answer_ready(group& all);
  static error late(const std::string& name, const group& waiting, bool acknowledged);

  outbox& out_;
  std::map<std::string, group> groups_;
};

} // namespace towpath::kv
