#pragma once

#include <towpath/transports/rdma/device.hpp>

#include <map>

namespace towpath::test {

/// What has been asked of some cards since `reset`, as libibverbs sees it. Only reads and writes
/// count.
struct traffic {
  std::map<std::string, std::uint64_t> bytes_by_card;
  std::uint64_t requests = 0;
  std::uint64_t signalled = 0;
  /// The most bytes that were posted, and not yet known to have completed.
  std::uint64_t peak_in_flight = 0;

  /// Puts itself between the cards and their provider, before they are used.
  static void watch(const rdma::card_list& cards);
  static void reset();
  static traffic so_far();

  std::uint64_t bytes() const;
};

} // namespace towpath::test
