#pragma once

#include <towpath/core/error.hpp>

namespace towpath {

inline error transfer_stopped() {
  return {errc::cancelled, "the transfer was stopped"};
}

inline error write_lease_ended() {
  return {errc::stale_handle, "the space to write to is no longer leased"};
}

inline error closed_channel() {
  return {errc::peer_lost, "the channel is closed"};
}

} // namespace towpath
