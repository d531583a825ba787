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
  /// With an empty `path` it saves nothing. Saving blocks, and so runs on `saver`.
  static result<purge_keeper> open(std::string path, purge_storage storage,
                                   std::shared_ptr<executor> saver);

  const purge_log& list() const { return log_; }

  /// Returns those that it did not know.
  std::vector<purge_record> add(std::span<const purge_record> purges);

  struct comparison {
    std::vector<purge_record> missed;
    /// Whether we know of purges that the other list lacks.
    bool knows_more = false;
  };

  /// Adds the encoded list of a member, or of etcd.
  comparison catch_up(std::span<const std::byte> encoded);

private:
  std::string path_;
  purge_storage storage_;
  std::shared_ptr<executor> saver_;
  purge_log log_;
};

} // namespace towpath
