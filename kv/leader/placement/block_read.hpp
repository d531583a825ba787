#pragma once

#include <towpath/messages/location.hpp>
#include <towpath/messages/members.hpp>

#include <towpath/core/time.hpp>

namespace towpath::kv {

/// An order to copy blocks from a member's arena into the node's own.
struct block_read {
  std::uint64_t number = 0;
  member from;
  std::uint64_t block_bytes = 0;
  /// One location in each for every block.
  location_list remote;
  location_list local;
  time_point deadline;
};

} // namespace towpath::kv
