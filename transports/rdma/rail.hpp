#pragma once

#include <towpath/core/os/mapping.hpp>
#include <towpath/core/time.hpp>
#include <towpath/transports/rdma/card_choice.hpp>
#include <towpath/transports/rdma/frame_sequence.hpp>
#include <towpath/transports/rdma/move_order.hpp>
#include <towpath/transports/rdma/queue_pair.hpp>

namespace towpath::rdma {

/// What one side needs to know of the other's end of a rail.
struct rail_end {
  endpoint frames;
  /// Of the second queue pair, whose other facts are the first one's.
  std::uint32_t moves_number = 0;
  std::uint32_t moves_first_packet = 0;
  /// Not zero if its port takes only packets with a routing header, as virtual functions do.
  std::uint32_t needs_header = 0;
};

/// A channel's connection through one of our cards to one of the peer's. Not thread-safe.
///
/// Frames and moves have a queue pair each, since a frame that a frozen peer has no room for would
/// hold up every read behind it. Version 1 of the protocol has one for both.
class rail {
public:
  struct role {
    card_pair cards;
    bool inviter = false;
    bool one_pair = false;
  };

  /// With `peer`, it takes an address that suits that one.
  static result<std::unique_ptr<rail>> create(const card_list& cards, const role& wanted,
                                              const gid* peer);

  rail_end local() const;

  /// The dialer then sends an empty packet, whose arrival proves the rail to both sides.
  status connect(const rail_end& remote);

  const card_pair& cards() const { return role_.cards; }
  const std::string& name() const { return card_->name; }
  bool works() const { return proven_ && !failure_; }
  bool was_proven() const { return proven_; }
  const std::optional<error>& failure() const { return failure_; }

  /// Whether the peer refused a request, as it would on any rail.
  bool was_refused() const { return refused_; }

  /// Only the first reason counts.
  void fail_with(const error& reason);

  /// Readable once a completion has come since `arm`.
  int descriptor() const { return notifier_->fd; }
  void arm();
  void take_events();

  /// Handles the completions that have come. Returns whether there were any.
  bool poll(frame_sequence& frames);

  /// Posts packets for as long as it has room.
  void send(frame_sequence& frames);
  bool is_sending() const { return packets_confirmed_ != packets_posted_; }

  /// Gives the peer room for further packets.
  void renew_receives();

  bool has_room_for(const chunk& work) const;
  void post(const chunk& work);
  const std::deque<chunk>& in_flight() const { return in_flight_; }

  /// The bytes in flight, and then those of its whole life.
  std::pair<std::uint64_t, std::uint64_t> load() const { return {bytes_in_flight_, bytes_posted_}; }

  /// When a chunk last ended, or was posted with none before it.
  time_point last_progress() const { return last_progress_; }

  /// Has the card let go of all memory, and gives `frames` the packets that it must send again.
  /// What is left `in_flight` has not succeeded.
  void shut(frame_sequence& frames);

private:
  static constexpr std::uint32_t slots = 16;

  status open_queues(const route& way);
  void complete(const ibv_wc& done, frame_sequence& frames);
  void check(const status& outcome);
  ibv_sge slot_at(std::size_t index, std::uint32_t size) const;

  // Destroyed from the bottom up.
  std::shared_ptr<device> card_;
  role role_;
  /// The slots for receiving, those for sending, and one for a write's fence.
  mapping buffers_;
  registration buffer_keys_;
  std::shared_ptr<ibv_comp_channel> notifier_;
  std::shared_ptr<ibv_cq> completions_;
  std::optional<queue_pair> frames_;
  std::optional<queue_pair> moves_;

  route way_;
  bool proven_ = false;
  bool refused_ = false;
  bool armed_ = false;
  std::optional<error> failure_;

  /// The packet that is posted as number `n` on this rail has slot `n % slots`.
  std::array<frame_sequence::filled, slots> packets_{};
  std::uint64_t packets_posted_ = 0;
  std::uint64_t packets_confirmed_ = 0;
  std::vector<std::uint32_t> unposted_receives_;

  /// A queue pair completes its work in order, so each completion is that of the first.
  std::deque<chunk> in_flight_;
  std::size_t max_requests_ = 0;
  std::size_t requests_in_flight_ = 0;
  std::uint64_t bytes_in_flight_ = 0;
  std::uint64_t bytes_posted_ = 0;
  time_point last_progress_;
};

} // namespace towpath::rdma
