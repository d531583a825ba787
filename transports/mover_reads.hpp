#pragma once

#include <towpath/core/executor.hpp>
#include <towpath/core/os/mapping.hpp>
#include <towpath/core/units.hpp>
#include <towpath/transports/byte_mover.hpp>

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

namespace towpath {

/// Runs a `byte_mover`'s reads so that their callers can give up on them. A read cannot be
/// cancelled, so it runs on a thread of its own and lands in a buffer of this class. If its caller
/// leaves first, the buffer is quarantined until the read ends. Thread-safe.
class mover_reads {
public:
  static constexpr std::size_t buffers = 16;
  static constexpr std::size_t buffer_bytes = 4 * mib;
  /// So that one sender that hangs cannot take all buffers.
  static constexpr std::size_t max_buffers_per_peer = 4;
  /// The last of the buffers go only to senders that have none, so that several cannot either.
  static constexpr std::size_t first_buffers = buffers / 2;

  using stop_check = std::function<bool()>;
  using byte_counter = std::shared_ptr<std::atomic<std::uint64_t>>;

  /// `memory` holds the buffers, and is registered with `mover`.
  mover_reads(mapping memory, std::unique_ptr<byte_mover> mover, byte_counter quarantined);

  /// Refuses new reads, waits for those in flight, and destroys the mover. It blocks for as long as
  /// a sender hangs. Once `read` has been used, call this before the destructor.
  void close();

  /// The mover drops a peer once it has been removed as often as added, and its reads have ended.
  void add_peer(const std::string& peer);
  void remove_peer(const std::string& peer);

  /// Reads `size` bytes in pieces, and calls `use` on this thread with each piece and its offset.
  status read(const std::string& peer, std::uint64_t address, std::uint64_t size,
              const std::function<void(std::uint64_t, std::span<const std::byte>)>& use,
              const stop_check& stopped);

private:
  struct peer_state {
    /// Its open channels, and the calls of `read` that are under way.
    std::size_t users = 0;
    std::size_t buffers = 0;
    bool dropping = false;
  };

  using peer_entry = std::map<std::string, peer_state>::iterator;

  struct piece {
    peer_entry peer;
    std::span<std::byte> bytes;
    std::optional<status> outcome;
    bool abandoned = false;
  };

  // The caller of each of these holds the mutex.
  bool can_start(const peer_state& peer) const;
  std::shared_ptr<piece> start(peer_entry peer, std::uint64_t address, std::uint64_t size);
  void release(piece& used);
  void drop_if_unused(peer_entry peer);

  mapping memory_;
  std::unique_ptr<byte_mover> mover_;
  byte_counter quarantined_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool closed_ = false;
  std::vector<std::byte*> free_;
  std::map<std::string, peer_state> peers_;
  /// Has a thread for each buffer, and one for dropping peers while all of those hang.
  std::shared_ptr<executor> threads_ = make_thread_executor(buffers + 1);
};

} // namespace towpath
