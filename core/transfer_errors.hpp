#pragma once

#include <towpath/core/error.hpp>

namespace towpath {

inline error transfer_stopped() {
  return {errc::cancelled, "the transfer was stopped"};
}

inline error closed_channel() {
  return {errc::peer_lost, "the channel is closed"};
}

} // namespace towpath
