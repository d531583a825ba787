#pragma once

#include <towpath/relay/host.hpp>
#include <towpath/relay/slot_table.hpp>

#include <mutex>

namespace towpath::detail::relay {

/// A sender's slots, as one link of a receiver may claim them. Thread-safe.
class joined_slots {
public:
  /// `table` lies in `memory`, the sender's arena.
  joined_slots(std::shared_ptr<transport> path, channel_id channel,
               std::shared_ptr<const arena> memory, slot_table table, receiver_number number,
               std::uint32_t rank)
      : path_(std::move(path)), channel_(channel), memory_(std::move(memory)), table_(table),
        number_(number), rank_(rank) {}

  /// From now on, only puts that lie in the arena are claimed.
  void keep_to_arena() { reads_process_ = false; }

  bool claim(const relay_metadata& put, slot_places& content) const;

  /// Returns whether the claim was still ours. Tells the sender, if it wants to know.
  bool end_claim(const relay_metadata& put, slot_phase phase);

  /// Claims, copies and ends on this thread. If it fails, the put is as it was.
  bool get(const relay_metadata& put, std::span<const tensor_view> destinations,
           const copy_kernels& kernels);

  /// Whether this is one of the last puts that were received by a slot.
  bool has_received(std::uint64_t put) const { return received_[put % received_.size()] == put; }

private:
  bool copy_all(const relay_metadata& put, const slot_places& content,
                std::span<const tensor_view> destinations, const copy_kernels& kernels) const;
  /// Copies from the `staged_tail` as soon as it has got that far.
  bool read_process(std::uint64_t put, slot_places::place from, const tensor_view& into,
                    const copy_kernels& kernels, bool& has_used_kernel) const;
  bool read_arena(std::uint64_t offset, const tensor_view& into, byte_range range,
                  const copy_kernels& kernels) const;
  bool read_whole(slot_places::place from, const tensor_view& into,
                  const copy_kernels& kernels) const;

  std::shared_ptr<transport> path_;
  channel_id channel_;
  std::shared_ptr<const arena> memory_;
  slot_table table_;
  receiver_number number_;
  std::uint32_t rank_;
  std::atomic<bool> reads_process_{true};
  std::array<std::atomic<std::uint64_t>, 256> received_{};
};

/// The tensor at a slot's place, which has the type and the shape of `like`.
remote_tensor tensor_at(slot_places::place where, const tensor_description& like);

/// The senders whose short puts a caller's own thread may get, with no order to the `fetcher`.
/// Such a get never waits, so it has no deadline to keep and nothing to cancel. Thread-safe.
class slot_receiver {
public:
  explicit slot_receiver(std::uint64_t max_bytes) : max_bytes_(max_bytes) {}

  /// Returns false if the get has to be left to the fetcher.
  bool get(const relay_metadata& put, std::span<const tensor_view> destinations,
           const copy_kernels& kernels);

  void add(const std::string& address, incarnation sender, std::shared_ptr<joined_slots> slots);
  void remove(incarnation sender, const joined_slots& slots);

  /// Removes all senders, and takes no more.
  void close();

private:
  struct entry {
    std::string address;
    std::shared_ptr<joined_slots> slots;
  };

  std::uint64_t max_bytes_;
  std::mutex mutex_;
  std::map<incarnation, entry> senders_;
  bool is_closed_ = false;
};

} // namespace towpath::detail::relay
