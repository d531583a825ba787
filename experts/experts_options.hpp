#pragma once

#include <towpath/core/rdma_settings.hpp>
#include <towpath/core/time.hpp>

#include <string>

namespace towpath {

struct experts_options {
  /// Hosts that serve a model of another name are not used. It is needed if a cluster has several.
  std::string model;
  /// Empty means `TOWPATH_CREDENTIALS`, or else the user's default folder.
  std::string credentials;
  /// The transport for hosts that name none. Empty means the best that works.
  std::string require;
  /// Refuses hosts that do not encrypt tcp. Those that do need no option.
  bool tls = false;
  duration connect_timeout = std::chrono::seconds{10};
  /// Whether it also uses the other hosts of those nodes' cluster, as they come and go.
  bool discover = true;
  rdma_settings rdma{};
};

} // namespace towpath
