#pragma once

#include <towpath/core/os/mapping.hpp>
#include <towpath/core/os/poller.hpp>
#include <towpath/transports/frame_stream.hpp>
#include <towpath/transports/rdma/device.hpp>

#include <condition_variable>

namespace towpath::rdma {

/// What one side needs to know of the other's queue pair.
struct endpoint {
  std::array<std::uint8_t, 16> gid{};
  std::uint32_t number = 0;
  std::uint32_t first_packet = 0;
  std::uint32_t lid = 0;
  std::uint32_t mtu = 0;
  std::uint32_t reads_in_flight = 0;
};

/// Registered bytes on both sides.
struct one_sided_piece {
  std::byte* local;
  std::uint32_t local_key;
  std::uint64_t remote;
  std::uint32_t remote_key;
  std::uint64_t size;
};

/// A reliable connection. Frames travel as sends, and bytes as reads and writes. Thread-safe, but
/// only one thread calls `serve`, and nothing completes without it.
class queue_pair {
public:
  static result<std::shared_ptr<queue_pair>> create(const std::shared_ptr<device>& card,
                                                    bool inviter);

  endpoint local() const;
  status connect(const endpoint& remote);

  /// Sends an empty message. `proven` becomes true when it, or the peer's, has arrived.
  status probe();
  bool proven();

  status send(const frame& content);

  /// Returns only when all that it posted has ended. What the send queue cannot hold waits its
  /// turn.
  status move(transfer_direction direction, std::span<const one_sided_piece> pieces,
              const std::function<bool()>& stopped);

  /// Waits for completions until `deadline` or `interrupt`, and handles them.
  status serve(time_point deadline, const std::function<void(frame)>& deliver);
  void interrupt() { poller_.interrupt(); }

  /// Breaks the connection, and serves until the card has let go of all memory.
  void drain(const error& reason);

  /// Whether frames have yet to reach the peer's card.
  bool sending();

private:
  status post_receive(std::size_t slot);
  status post(ibv_send_wr work, ibv_sge piece);
  status flush_frames();
  void complete(const ibv_wc& done);
  std::byte* slot_at(std::size_t slot) const;

  // Destroyed from the bottom up.
  std::shared_ptr<device> card_;
  bool inviter_ = false;
  mapping buffers_;
  registration buffer_keys_;
  std::shared_ptr<ibv_comp_channel> notifier_;
  std::shared_ptr<ibv_cq> completions_;
  std::shared_ptr<ibv_qp> pair_;
  poller poller_;
  std::uint32_t first_packet_ = 0;

  std::mutex mutex_;
  std::condition_variable progress_;
  std::optional<error> broken_;
  bool proven_ = false;
  frame_encoder outbox_;
  frame_decoder inbox_;
  std::vector<std::size_t> free_send_slots_;
  std::vector<std::size_t> unposted_receives_;
  /// One-sided work completes in order, so two counters tell whose has ended.
  std::uint64_t moves_posted_ = 0;
  std::uint64_t moves_ended_ = 0;
};

} // namespace towpath::rdma
