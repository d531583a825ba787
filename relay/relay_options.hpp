#pragma once

#include <towpath/core/tensor_view.hpp>

#include <map>
#include <string>

namespace towpath {

/// One set of options serves all relay types; each ignores those of the others. docs/relay.md
/// describes them.
struct relay_options {
  std::string engine_id;
  /// The pool has `credits * slot_size_mb` MiB, and is counted in bytes.
  std::uint32_t credits = 4;
  double slot_size_mb = 64;
  device_id device;
  std::uint32_t rank = 0;
  /// Zero if unknown, which leaves ranks unchecked.
  std::uint32_t world_size = 0;
  std::string listen = "127.0.0.1:0";
  /// The HOST or HOST:PORT that receivers are told, if it differs from `listen`.
  std::string advertise;
  /// Empty means `TOWPATH_CREDENTIALS`, or else the user's default folder.
  std::string credentials;

  std::string socket;
  bool read_peer_memory = true;

  bool tls = false;

  std::string rdma_device;
  int rdma_port = 0;
  int rdma_gid_index = -1;

  /// For relay types of one's own.
  std::map<std::string, std::string> extra;
};

} // namespace towpath
