#pragma once

#include <towpath/core/result.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/messages/missed_purges.hpp>

#include <map>

namespace towpath {

/// The purges that a cluster has made, for the nodes that were away. Merging two logs in any order
/// gives one that covers both.
///
/// A purge's `made_at` is the same on all nodes, and says which of two is the later. What it takes
/// depends on each node's own clock, which gave its blocks their times. So each node also keeps a
/// cutoff for it.
///
/// Past its limits, the log forgets its oldest purges, and keeps only the time of the last of them.
/// A node that has missed any of those has to drop all that is as old. No other node does.
class purge_log {
public:
  /// A new purge. It is later than all that would cover it, whatever the clocks have done.
  purge_record stamp(const purge_filter& filter, wall_time now) const;

  /// Keeps a purge that this node has begun. False if the log covers it already.
  bool add(const purge_record& made, wall_time begun_at);

  /// Takes in another node's log, and returns what this one has to apply.
  missed_purges merge(const purge_log& theirs, wall_time now);
  bool covers(const purge_log& other) const;

  /// What a node applies again when it starts.
  std::vector<purge_record> to_repeat() const;

  /// The clock has gone back, so cutoffs from `from` on could take blocks that are written from
  /// `now` on. They are never repeated. Returns whether there were any.
  bool distrust(wall_time from, wall_time now);

  /// The oldest comes first.
  std::vector<purge_record> records() const;
  wall_time newest() const;

  /// The sender's clock, for a log that has just come from a member.
  std::optional<wall_time> sent_at() const { return sent_at_; }

  /// `now` is for a log that will be read at once.
  byte_buffer encode(std::optional<wall_time> now = {}) const;

  /// `protocol` means a newer format, and `io` damage. No bytes are an empty log.
  static result<purge_log> decode(std::span<const std::byte> bytes);

  /// A file that is missing, unreadable or damaged is an empty log.
  static result<purge_log> load(const std::string& path);
  status save(const std::string& path) const;

private:
  /// The model and the tenant.
  using names = std::pair<std::optional<std::string>, std::optional<std::string>>;

  struct entry {
    wall_time made_at;
    wall_time cutoff;
    bool is_repeated = true;
  };

  using entry_map = std::map<names, entry>;

  std::optional<wall_time> covered_until(const names& whose) const;
  bool insert(const names& whose, entry fresh);
  void forget_oldest();
  bool was_there_for_all_forgotten_by(const purge_log& theirs) const;
  std::vector<const entry_map::value_type*> in_order() const;

  entry_map entries_;
  /// Whether the entry with no names stands for forgotten purges, and is no purge of everything.
  bool has_forgotten_ = false;
  std::optional<wall_time> sent_at_;
};

} // namespace towpath
