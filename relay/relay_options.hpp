#pragma once

#include <towpath/core/rdma_settings.hpp>
#include <towpath/core/tensor_view.hpp>
#include <towpath/core/time.hpp>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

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

  /// Where one of these is set, it replaces the same member of `rdma`.
  std::string rdma_device;
  int rdma_port = 0;
  int rdma_gid_index = -1;

  /// For relay types of one's own.
  std::map<std::string, std::string> extra;

  /// The first of three TCP ports for the data paths. Zero picks free ones.
  std::uint32_t data_port = 0;

  rdma_settings rdma{};
};

struct put_options {
  std::string request_id;
  /// The ranks that must each get it. Empty means any `receivers` receivers.
  std::vector<std::uint32_t> dst_ranks;
  std::uint32_t receivers = 1;
  /// Completes once the tensors are copied into the pool, where they wait until `timeout`.
  bool stage = false;
  /// Without one it has 30 s, which `wait_for_completion` can extend.
  std::optional<duration> timeout;
  /// The tensors' owner. It is held until the put has ended, and until no receiver has the tensors'
  /// GPU memory open. Without one, a put by CUDA IPC ends only once that memory has been closed.
  std::shared_ptr<void> keep_alive{};
};

struct get_options {
  std::string request_id;
  /// As for a put.
  std::optional<duration> timeout;
  /// Says that this thread will wait for the get right away. It may then start the copy without
  /// first asking the kernel whether writing to the destinations could block.
  bool waits_at_once = false;
};

struct relay_stats {
  std::uint64_t pool_bytes = 0;
  std::uint64_t used_bytes = 0;
  /// Of puts that have ended while a receiver still borrows them.
  std::uint64_t quarantined_bytes = 0;
  std::size_t operations = 0;
  /// How often it has staged a put because a receiver could not read it in place.
  std::uint64_t staging_fallbacks = 0;
};

struct relay_route {
  std::string transport;
  /// Why no better way is used.
  std::vector<std::string> reasons;
};

} // namespace towpath
