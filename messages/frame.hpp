#pragma once

#include <towpath/core/ids.hpp>
#include <towpath/core/wire.hpp>

#include <string>

namespace towpath {

inline constexpr std::size_t max_frame_bytes = std::size_t{64} << 20U;

enum class frame_kind : std::uint32_t {
  request = 1,
  reply = 2,
  /// Expects no reply.
  notice = 3,
};

/// A small message on a data path. Frames arrive in the order in which they were sent.
struct frame {
  frame_kind kind = frame_kind::notice;
  /// Chosen by the sender of a request, and repeated in its reply.
  std::uint64_t call = 0;
  byte_buffer payload;
};

/// Lets its bearer open one channel, once. It travels on the authenticated control plane.
struct channel_ticket {
  std::string transport;
  std::string address;
  std::string secret;
};

} // namespace towpath
