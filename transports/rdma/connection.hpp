#pragma once

#include <towpath/core/gpu/access.hpp>
#include <towpath/core/os/poller.hpp>
#include <towpath/transports/rdma/rail.hpp>

#include <condition_variable>

namespace towpath::rdma {

/// Names one try at a rail to both sides. The dialer counts them.
enum class rail_id : std::uint32_t {};

/// A channel's rails, as one. Frames take any one rail, and moves are spread over those that are
/// nearest to their memory. What a failed rail had in flight goes to the others, and the connection
/// breaks with the last.
///
/// Thread-safe, under one lock. The channel's own thread calls `serve`. A thread that waits for a
/// move polls the cards itself for a moment, which saves two wake-ups, and then sleeps until the
/// channel's thread has seen the move end.
class connection {
public:
  struct loss {
    rail_id id{};
    std::string card;
    bool had_worked = false;
    error reason;
  };

  /// What has happened since the last `serve`.
  struct news {
    std::vector<rail_id> proven;
    std::vector<loss> lost;
    std::vector<frame> frames;
    std::optional<error> broken;
  };

  connection(poller events, bool inviter) : poller_(std::move(events)), inviter_(inviter) {}

  /// The rail has been connected, and is used once it is proven.
  status attach(rail_id id, std::unique_ptr<rail> fresh);
  void detach(rail_id id, const error& reason);

  /// Waits for news until `deadline` or `interrupt`. It may return early with none.
  news serve(time_point deadline);
  void interrupt() { poller_.interrupt(); }

  /// Fails all moves. On return, no card touches any memory for this connection.
  void shut(const error& reason);

  status send(const frame& content);

  /// Whether frames have yet to reach the peer's card.
  bool is_sending();

  /// Up to `most` of our cards that have a rail, those that work first.
  card_set cards_in_use(std::size_t most);

  /// `drain` must follow, unless the order has ended.
  void start(move_order& order);
  bool has_succeeded(const move_order& order);

  /// The order is still under way if this returns because of `stopped`.
  status wait(const move_order& order, const gpu::stop_check& stopped);

  /// Drops what has not been posted.
  void cancel(move_order& order);

  /// Returns once a cancelled order has ended. A rail that holds it up is given up.
  void drain(const move_order& order);

private:
  struct entry {
    std::unique_ptr<rail> line;
    bool announced = false;
  };

  bool pump();
  bool poll_rails();
  void retire(std::map<rail_id, entry>::iterator which);
  void send_packets();
  void post_chunks();
  void break_with(const error& reason);
  bool collect_news();

  poller poller_;
  bool inviter_;
  std::mutex mutex_;
  std::condition_variable progress_;
  std::map<rail_id, entry> rails_;
  bool has_worked_ = false;
  std::optional<error> last_loss_;
  std::optional<error> broken_;
  frame_sequence frames_;
  /// Packets keep to one rail until it fails, since two would not keep their order.
  rail* frame_rail_ = nullptr;
  std::deque<chunk> waiting_;
  news news_;
  time_point spin_until_;
};

/// The orders that one transfer has in flight, which are awaited in their order. It ends only once
/// the cards have let go of them all.
class move_window {
public:
  explicit move_window(connection& link) : link_(link) {}
  move_window(const move_window&) = delete;
  move_window& operator=(const move_window&) = delete;
  ~move_window();

  std::size_t size() const { return orders_.size(); }
  bool empty() const { return orders_.empty(); }

  void push(move_order order);

  /// How many of the oldest have succeeded.
  std::size_t count_arrived() const;

  /// Waits for the oldest, and takes it out if it has succeeded.
  status pop(const gpu::stop_check& stopped);

private:
  connection& link_;
  std::deque<move_order> orders_;
};

} // namespace towpath::rdma
