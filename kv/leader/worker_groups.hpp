#pragma once

#include <towpath/core/time.hpp>
#include <towpath/kv/protocol.hpp>
#include <towpath/messages/cache_stats.hpp>

#include <map>

namespace towpath::kv {

/// Starts the ranks of an engine together. A `join` is answered once every rank of its group has
/// joined, and an `acknowledge` once every rank has acknowledged that.
class worker_groups {
public:
  struct answer {
    channel_id client;
    std::uint64_t call;
    status outcome;
  };

  void on_request(channel_id client, std::uint64_t call, const request& wanted,
                  time_point deadline);

  /// Another worker may then take its rank.
  void leave(channel_id client);

  void advance(time_point now);
  time_point next_wakeup() const;
  std::vector<answer> take_answers() { return std::exchange(answers_, {}); }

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

  status enter(channel_id client, const request& wanted);
  static error late(const std::string& name, const group& waiting, bool acknowledged);

  std::map<std::string, group> groups_;
  std::vector<answer> answers_;
};

} // namespace towpath::kv
