#pragma once

#include <towpath/core/executor.hpp>
#include <towpath/node/cluster/purge_log.hpp>

namespace towpath {

/// Where a node keeps its list of purges across restarts.
struct purge_storage {
  std::function<result<purge_log>(const std::string& path)> load = purge_log::load;
  std::function<status(const purge_log&, const std::string& path)> save = &purge_log::save;
};

/// A node's copy of the cluster's list of purges, which it saves after each change.
class purge_keeper {
public:
  /// It keeps a copy at each of `paths`, so that any one directory has the list. Saving blocks, and
  /// so runs on `saver`.
  static result<purge_keeper> open(std::vector<std::string> paths, purge_storage storage,
                                   std::shared_ptr<executor> saver,
                                   std::function<wall_time()> clock);

  /// What the node applies before it serves. Call it once the tiers are open.
  missed_purges start();

  purge_record stamp(const purge_filter& filter) const { return log_.stamp(filter, clock_()); }

  /// `on_saved` runs on any thread, once the list with this purge is saved or has failed to be.
  void add(const purge_record& made, wall_time begun_at, std::function<void(status)> on_saved);

  void on_clock_set_back(std::chrono::milliseconds step);

  byte_buffer for_members() const { return log_.encode(clock_()); }
  byte_buffer for_etcd() const { return log_.encode(); }

  struct comparison {
    missed_purges missed;
    /// Whether we know of purges that the other list lacks.
    bool knows_more = false;
  };

  /// Adds the encoded list of a member, or of etcd.
  comparison catch_up(std::span<const std::byte> encoded);

private:
  /// What the saver's jobs share.
  struct files {
    std::vector<std::string> paths;
    purge_storage storage;
    std::uint64_t saved_version = 0;
  };

  void save(bool has_changed, std::function<void(status)> on_saved = {});

  std::shared_ptr<files> files_;
  std::shared_ptr<executor> saver_;
  std::function<wall_time()> clock_;
  purge_log log_;
  std::uint64_t version_ = 0;
  /// The copies that differ from `log_`, until the start has merged them.
  std::vector<purge_log> other_copies_;
};

} // namespace towpath
