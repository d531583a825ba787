#pragma once

#include <towpath/transports/frame_stream.hpp>

#include <map>

namespace towpath::rdma {

/// A stretch of the stream of frames, which travels as one send.
struct packet {
  static constexpr std::size_t max_bytes = 8192;

  std::uint32_t number = 0;
  byte_buffer bytes;
};

/// Keeps a channel's frames whole and in order while the cards under them change. A sender cannot
/// know which of its last packets a dead card delivered, so it sends those again, and the receiver
/// tells by their numbers. It does no I/O.
class frame_sequence {
public:
  struct filled {
    std::uint32_t number;
    std::uint32_t size;
  };

  status push(const frame& content) { return outbox_.push(content); }
  std::size_t backlog() const { return outbox_.backlog(); }
  bool has_packets() const { return !again_.empty() || backlog() != 0; }

  /// Writes the next packet to `slot`, which has `packet::max_bytes`.
  filled fill(std::byte* slot);

  /// These go first, in their order.
  void send_again(std::vector<packet> unconfirmed);

  /// A packet of protocol version 1 has no number.
  void receive(std::optional<std::uint32_t> number, std::span<const std::byte> bytes);

  /// Whether a packet has come before an earlier one.
  bool has_gap() const { return !early_.empty(); }

  result<std::optional<frame>> pop() { return inbox_.pop(); }

private:
  frame_encoder outbox_;
  std::deque<packet> again_;
  std::uint32_t sent_ = 0;
  frame_decoder inbox_;
  std::map<std::uint32_t, byte_buffer> early_;
  std::uint32_t received_ = 0;
};

} // namespace towpath::rdma
