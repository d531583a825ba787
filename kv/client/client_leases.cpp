#include <towpath/kv/client/client_leases.hpp>

#include <algorithm>

namespace towpath::kv {

void client_leases::add(lease_id id, std::shared_ptr<const granted_lease> granted, time_point now) {
  // The node keeps no lease for an empty grant, or for blocks in files.
  if (granted->blocks != 0 && !granted->is_in_files()) {
    heartbeat_interval_ = std::chrono::milliseconds{std::max(granted->heartbeat_ms, 1U)};
    if (next_heartbeat() == never)
      next_heartbeat_ = now + heartbeat_interval_;
  }
  leases_.emplace(id, std::move(granted));
}

std::shared_ptr<const granted_lease> client_leases::find(lease_id id) const {
  const auto found = leases_.find(id);
  return found == leases_.end() ? nullptr : found->second;
}

bool client_leases::take_heartbeat(time_point now) {
  if (leases_.empty() || now < next_heartbeat_)
    return false;
  next_heartbeat_ = now + heartbeat_interval_;
  return true;
}

} // namespace towpath::kv
