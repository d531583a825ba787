#pragma once

#include <towpath/kv/kv_call.hpp>

#include <map>
#include <set>

namespace towpath::simulator {

/// Checks that reports are true of a cluster that began empty: no call finds a block that nobody
/// has stored, and no load finds one that a purge has reported gone. Calls have rising tags.
class block_history {
public:
  void on_submitted(std::uint64_t tag, const kv_call& call);
  status on_ended(std::uint64_t tag, const kv_call& call, const result<kv_outcome>& outcome);

  /// Returns a number for `confirm_purge`.
  std::size_t begin_purge(const std::string& model);

  /// The purge has succeeded, and every node was there for it.
  void confirm_purge(std::size_t number) { purges_.at(number).last_tag_before = last_tag_; }

  /// The loads that were made after a purge of their model had been confirmed.
  std::size_t loads_after_a_purge() const { return loads_after_a_purge_; }

private:
  struct purge {
    std::string model;
    /// Of the stores that were under way when it began, and of all later ones.
    std::set<block_key> stored_since;
    std::uint64_t last_tag_before = UINT64_MAX;
  };

  std::uint64_t last_tag_ = 0;
  std::set<block_key> stored_;
  std::map<std::uint64_t, kv_keys> stores_under_way_;
  std::vector<purge> purges_;
  std::size_t loads_after_a_purge_ = 0;
};

} // namespace towpath::simulator
