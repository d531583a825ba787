#pragma once

#include <towpath/relay/host.hpp>
#include <towpath/relay/slot_table.hpp>

#include <mutex>

namespace towpath::detail::relay {

struct environment;

/// Writes a relay's puts into its slots, and lets most of them begin and end on their callers'
/// threads. Thread-safe. Its lock is held around no call but short copies, the clock's and the
/// transport's `expose`.
///
/// A put that needs no waiting is offered at once and then held here. It counts as an order that
/// the `publisher` has not read yet, which therefore takes all held puts before it acts on
/// anything. If the put is received before that and its caller notices, the publisher never hears
/// of it. Otherwise it takes the put within `look_period`, and from then on keeps its deadline.
class slot_sender {
public:
  /// Also how late the end of a put is noticed if nobody waits for it. Each period costs a timer.
  static constexpr duration look_period = std::chrono::milliseconds{10};

  slot_sender(const environment& world, std::function<time_point()> clock);

  /// Valid while the arena is.
  const slot_table& slots() const { return slots_; }

  /// Whether the tensor can be read from the pool as it is.
  bool is_in_pool(const tensor_view& tensor) const;

  // These are for callers. Each returns false if it has to be left to the publisher.

  /// Takes the order if it succeeds. Otherwise it counts as a `note_order`.
  bool hold(put_order& order);
  bool retime(const retime_order& order);

  /// Ends the put if a receiver has finished with it.
  bool collect(operation_id id);

  /// For a caller that has nothing to do but wait: copies one more piece of the put into the arena,
  /// where its receiver reads faster than through the kernel. It works from the end, so the two
  /// meet.
  bool stage_more(operation_id id);

  /// Comes before an order that later puts must not overtake is posted.
  void note_order();

  // The rest is the publisher's.

  /// The held puts, the newest first.
  std::vector<put_order> take();

  /// Fails the held puts.
  void drop_all(const error& reason);

  /// Answers a `note_order`, once the order's credit is accounted for.
  void note_order_read() { ++orders_read_; }

  /// Says how many bytes of credit are free, if puts may be held at all. Returns when to `take`.
  time_point allow(std::optional<std::uint64_t> credit, time_point now);

  /// Names a channel that has joined. With no path, nothing is offered.
  void expose_on(std::shared_ptr<transport> path, channel_id channel);

  /// Offers `tensors`, which are the put's own or their copies. Returns whether it has.
  bool offer(put_order& order, std::span<const tensor_view> tensors, bool watched);

private:
  struct held_put {
    put_order order;
    std::uint64_t credit = 0;
  };

  std::optional<held_put>* find(operation_id id);
  /// Withdraws a held put and releases the lock. It then ends as its slot says, or else fails.
  void end(std::optional<held_put>& place, std::unique_lock<std::mutex>& lock, const error& reason);
  std::uint64_t offset_of(const void* data) const;
  bool write_slot(put_order& order, std::span<const tensor_view> tensors, bool watched);

  // Callers may keep this object after the relay has stopped, so it owns neither the arena nor the
  // clock. It uses them only while it has a path or a held put, which the publisher ends first.
  std::span<std::byte> pool_;
  slot_table slots_;
  std::span<std::byte> tail_;
  std::function<time_point()> clock_;
  /// Only the publisher's thread uses it.
  std::uint64_t orders_read_ = 0;

  std::mutex mutex_;
  std::shared_ptr<transport> path_;
  channel_id channel_{};
  /// These two are by slot.
  std::vector<std::optional<held_put>> held_;
  std::vector<std::uint64_t> witnesses_;
  /// The put that `tail_` is of, and how many of its bytes are there.
  operation_id tail_owner_ = 0;
  std::uint64_t tail_size_ = 0;
  std::size_t held_count_ = 0;
  std::uint64_t held_credit_ = 0;
  std::optional<std::uint64_t> free_credit_;
  std::uint64_t orders_noted_ = 0;
  /// What `orders_read_` was when `free_credit_` was set.
  std::uint64_t orders_counted_ = 0;
  time_point next_look_ = never;
  bool is_in_use_ = false;
};

/// What a put has come to if its slot is finished.
status outcome_of(slot_state finished);

error receiver_gave_up();

} // namespace towpath::detail::relay
