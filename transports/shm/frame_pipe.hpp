#pragma once

#include <towpath/core/result.hpp>
#include <towpath/messages/frame.hpp>

#include <deque>
#include <optional>

namespace towpath::shm {

/// One end of a pair of byte rings in shared memory, carrying frames of any size both ways.
///
/// The peer can write anything to that memory, so each end keeps its own positions and checks
/// those of the other. One end is not thread-safe.
class frame_pipe {
public:
  static constexpr std::size_t ring_bytes = std::size_t{64} << 10U;
  static constexpr std::size_t shared_bytes = 4096 + 2 * ring_bytes;

  enum class end { inviter, dialer };

  /// `shared` has `shared_bytes`, which start as zeros.
  frame_pipe(std::byte* shared, end which);

  /// Queues a frame behind those that have not fitted yet. Call `flush` next.
  void push(frame content);

  /// Writes what fits of the queued frames.
  status flush();

  /// The next whole frame, if there is one.
  result<std::optional<frame>> pop();

  /// The bytes of queued frames.
  std::size_t backlog() const { return backlog_; }

  bool can_flush() const;
  bool can_pop() const;

  /// Tells the peer whether it must wake this end. Look for work once more after setting it.
  void set_asleep(bool asleep);

  /// Whether the peer sleeps although it has work. True once for each sleep.
  bool take_wake_request();

private:
  struct shared_end;

  struct header {
    std::uint32_t size = 0;
    frame_kind kind{};
    std::uint64_t call = 0;
  };

  void write_bytes(const void* from, std::size_t size);
  void read_bytes(void* to, std::size_t size);
  status fill_ring();

  shared_end* own_;
  shared_end* peer_;
  std::byte* out_;
  const std::byte* in_;
  std::uint64_t written_ = 0;
  std::uint64_t read_ = 0;
  bool peer_has_work_ = false;

  std::deque<frame> outbox_;
  std::size_t backlog_ = 0;
  /// How much of the first queued frame's payload is written, once its header is.
  std::optional<std::size_t> sent_;

  std::optional<header> arriving_;
  byte_buffer payload_;
};

} // namespace towpath::shm
