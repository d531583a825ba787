#pragma once

#include <towpath/messages/location.hpp>
#include <towpath/transports/rdma/side_protocol.hpp>

namespace towpath::rdma {

/// Reads the guards of some locations from a peer, while other moves go on. Guards that lie close
/// together take one read.
class guard_check {
public:
  /// All four outlive it.
  guard_check(connection& link, const region& buffer, const remote_arena& peer,
              const location_list& remote);

  /// It vouches for the bytes that had arrived before this.
  void start();
  bool is_running() const { return !reads_.empty(); }
  bool is_ready() const { return reads_.count_arrived() != 0; }

  /// How many leading locations still had their generation.
  result<std::size_t> finish(const gpu::stop_check& stopped);

private:
  /// As many guards as the buffer holds.
  struct round {
    move_order order;
    /// For each location in it: its index, and where its guard lands, counted in guards.
    std::vector<std::pair<std::size_t, std::size_t>> places;
  };

  const region& buffer_;
  const location_list& remote_;
  std::vector<round> rounds_;
  move_window reads_;
};

} // namespace towpath::rdma
