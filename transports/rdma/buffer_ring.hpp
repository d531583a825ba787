#pragma once

#include <towpath/core/gpu/port.hpp>
#include <towpath/core/os/mapping.hpp>
#include <towpath/core/time.hpp>
#include <towpath/transports/rdma/region.hpp>

#include <deque>
#include <list>
#include <map>

namespace towpath::rdma {

/// Memory that is registered once, and that one transfer at a time passes its batches through.
/// Buffers are given back in the order in which they were claimed.
class buffer_ring {
public:
  /// The GPU that packs and unpacks, if any, and whether the ring is in its own memory.
  struct place {
    std::shared_ptr<gpu::port> packer;
    bool on_gpu = false;

    bool operator==(const place&) const = default;
  };

  static result<std::unique_ptr<buffer_ring>> create(const card_list& cards, const place& where,
                                                     std::uint64_t size);

  const place& where() const { return where_; }
  const region& bytes() const { return *bytes_; }
  std::uint64_t size() const { return bytes_->memory.size(); }

  /// With batches of this size, most of the ring is in flight while one is unpacked.
  std::uint64_t batch_bytes() const { return size() / 8; }

  /// Host memory, for the guards that are read to check a transfer.
  const region& guards() const { return *guards_; }

  /// Null if there is no room until more is released.
  std::byte* claim(std::uint64_t size);
  void release_oldest() { claimed_.pop_front(); }
  void release_all() { claimed_.clear(); }

private:
  place where_;
  // The registrations end before their memory.
  mapping host_memory_;
  gpu::memory gpu_memory_;
  std::shared_ptr<region> bytes_;
  std::shared_ptr<region> guards_;
  /// Where each buffer in use begins, and where the last one ends. Positions count on past the end
  /// of the ring.
  std::deque<std::uint64_t> claimed_;
  std::uint64_t head_ = 0;
};

/// Keeps a transport's rings, of which there are never more than transfers under way. Thread-safe.
class ring_pool {
public:
  explicit ring_pool(card_list cards) : cards_(std::move(cards)) {}

  /// A ring of at least `least` bytes, which comes back when it is dropped. One that is wanted on a
  /// GPU is in pinned memory where GPUDirect does not work.
  result<std::shared_ptr<buffer_ring>> take(buffer_ring::place where, std::uint64_t least);

  /// False once GPUDirect has been found not to work with this GPU.
  bool may_reach(const gpu::port& target);

private:
  std::unique_ptr<buffer_ring> take_idle(const buffer_ring::place& where, std::uint64_t least);
  result<std::unique_ptr<buffer_ring>> make_on_gpu(const buffer_ring::place& where,
                                                   std::uint64_t least);
  result<std::unique_ptr<buffer_ring>> make_on_host(const buffer_ring::place& where,
                                                    std::uint64_t least);
  std::shared_ptr<buffer_ring> lend(std::unique_ptr<buffer_ring> ring);

  card_list cards_;
  std::mutex mutex_;
  std::list<std::unique_ptr<buffer_ring>> idle_;
  /// For each GPU whose memory could not be had, when to ask again.
  std::map<const gpu::port*, time_point> direct_after_;
};

} // namespace towpath::rdma
