#pragma once

#include <towpath/kv/protocol.hpp>

#include <map>

namespace towpath::kv {

/// What a node has granted in its reply to a `pin` or an `allocate`.
struct granted_lease {
  bool writable = false;
  kv_keys keys;
  /// The position in `keys` of the request's first key.
  std::size_t offset = 0;
  /// The rest is as in those replies.
  std::uint32_t blocks = 0;
  std::uint32_t refused = 0;
  std::uint32_t onward = 0;
  std::uint32_t heartbeat_ms = 0;
  std::vector<std::uint32_t> leased;
  std::vector<std::uint64_t> checksums;
  location_list locations;
  file_locations files;

  bool is_in_files() const { return !files.blocks.empty(); }
};

/// The leases that a client has from one node, and when that node must next hear from it.
class client_leases {
public:
  /// The lease belongs to the caller of the session, until `take_over`.
  void add(lease_id id, std::shared_ptr<const granted_lease> granted, time_point now);

  /// An operation owns the lease from now on, so that nobody can give it back under a copy.
  void take_over(lease_id id) { leases_.at(id) = nullptr; }

  void erase(lease_id id) { leases_.erase(id); }
  bool empty() const { return leases_.empty(); }

  /// Null unless the caller has the lease.
  std::shared_ptr<const granted_lease> find(lease_id id) const;

  /// Whether to send a heartbeat now. The next is due one interval later.
  bool take_heartbeat(time_point now);
  time_point next_heartbeat() const { return leases_.empty() ? never : next_heartbeat_; }

private:
  std::map<lease_id, std::shared_ptr<const granted_lease>> leases_;
  duration heartbeat_interval_{};
  time_point next_heartbeat_ = never;
};

} // namespace towpath::kv
