#include <towpath/transports/rdma/connection.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/core/transfer_errors.hpp>

#include <algorithm>
#include <thread>
#include <tuple>

namespace towpath::rdma {
namespace {

using namespace std::chrono_literals;

// A card of 100 Gb/s ends a chunk sooner than this, so nobody sleeps in the midst of a transfer.
constexpr auto spin_time = 100us;
constexpr auto stop_check_interval = 2ms;

// How long a stopped transfer waits for a rail that moves nothing. One lost packet takes 268 ms.
constexpr auto drain_patience = 300ms;

// A dialer has one rail at a time for each card, and withdraws each before it offers the next.
constexpr std::size_t max_rails = 2 * max_cards;

bool has_key(const remote_place* place, std::size_t card) {
  return place == nullptr || (card < place->keys.size() && place->keys[card] != no_key);
}

bool can_carry(const rail& line, const move_order& order) {
  const auto [local, remote] = line.cards();
  return line.works() && order.local->registrations[local] && has_key(order.remote, remote) &&
         has_key(order.fence, remote);
}

} // namespace

status connection::attach(rail_id id, std::unique_ptr<rail> fresh) {
  const std::lock_guard lock{mutex_};
  if (broken_)
    return *broken_;
  if (rails_.size() == max_rails || rails_.contains(id))
    return fail(errc::protocol, "the peer has offered too many RDMA connections, or one twice");
  TOWPATH_CHECK(poller_.watch(fresh->descriptor(), static_cast<std::uint64_t>(id)));
  rails_.emplace(id, entry{std::move(fresh)});
  return {};
}

void connection::detach(rail_id id, const error& reason) {
  const std::lock_guard lock{mutex_};
  if (const auto found = rails_.find(id); found != rails_.end())
    found->second.line->fail_with(reason);
  pump();
}

connection::news connection::serve(time_point deadline) {
  std::unique_lock lock{mutex_};
  // A reply tends to follow a frame, and another request a reply.
  const bool spinning = steady_clock::now() < spin_until_;
  if (!spinning)
    for (const auto& [id, each] : rails_)
      each.line->arm();
  if (!collect_news()) {
    lock.unlock();
    if (spinning)
      std::this_thread::yield();
    const auto ready = spinning ? std::vector<std::uint64_t>{} : poller_.wait(deadline);
    lock.lock();
    for (const auto key : ready)
      if (const auto found = rails_.find(static_cast<rail_id>(key)); found != rails_.end())
        found->second.line->take_events();
    collect_news();
  }
  if (!news_.frames.empty())
    spin_until_ = steady_clock::now() + spin_time;
  return std::exchange(news_, {});
}

bool connection::collect_news() {
  pump();
  auto next = frames_.pop();
  for (; next && *next; next = frames_.pop())
    news_.frames.push_back(std::move(**next));
  if (!next)
    break_with(next.error());
  news_.broken = broken_;
  return broken_ || !news_.frames.empty() || !news_.proven.empty() || !news_.lost.empty();
}

/// Handles all completions, and posts what then has room. Returns whether there were any.
bool connection::pump() try {
  const auto has_failed = [](const auto& each) { return each.second.line->failure().has_value(); };
  bool any = false;
  do {
    while (poll_rails())
      any = true;
    const auto works = [](const auto& each) { return each.second.line->works(); };
    if (has_worked_ && last_loss_ && std::ranges::none_of(rails_, works))
      break_with(*last_loss_);
    // Every rail has been polled since the later packet came, so the earlier one is on none.
    if (frames_.has_gap())
      break_with(fail(errc::io, "a frame was lost with an RDMA card"));
    send_packets();
    post_chunks();
    if (!inviter_ || frames_.backlog() <= unread_reply_limit)
      for (const auto& [id, each] : rails_)
        each.line->renew_receives();
  } while (std::ranges::any_of(rails_, has_failed));
  if (any)
    progress_.notify_all();
  return any;
} catch (...) {
  // Completions may have been dropped, so nothing could be trusted to end.
  break_with(current_error());
  return true;
}

bool connection::poll_rails() {
  bool any = false;
  for (auto next = rails_.begin(); next != rails_.end();) {
    const auto each = next++;
    auto& line = *each->second.line;
    any = line.poll(frames_) || any;
    if (line.failure())
      line.shut(frames_);
    if (line.was_proven() && !std::exchange(each->second.announced, true)) {
      news_.proven.push_back(each->first);
      has_worked_ = true;
    }
    if (line.failure()) {
      retire(each);
      return true;
    }
  }
  return any;
}

void connection::retire(std::map<rail_id, entry>::iterator which) {
  const auto& line = *which->second.line;
  const auto reason = *line.failure();
  // A tensor that was withdrawn in the midst of a read is refused on every rail.
  if (line.was_refused())
    return break_with(reason);
  news_.lost.push_back({which->first, line.name(), line.was_proven(), reason});
  if (line.was_proven())
    last_loss_ = reason;
  waiting_.insert(waiting_.begin(), line.in_flight().begin(), line.in_flight().end());
  frame_rail_ = frame_rail_ == &line ? nullptr : frame_rail_;
  poller_.forget(line.descriptor());
  rails_.erase(which);
  poller_.interrupt();
}

void connection::send_packets() {
  for (const auto& [id, each] : rails_)
    if (frame_rail_ == nullptr && each.line->works())
      frame_rail_ = each.line.get();
  if (frame_rail_ != nullptr && frame_rail_->works())
    frame_rail_->send(frames_);
}

void connection::post_chunks() {
  for (; !waiting_.empty(); waiting_.pop_front()) {
    const auto& next = waiting_.front();
    auto& order = *next.order;
    const auto cost = [&](const rail& line) {
      return std::tuple{order.local->distances[line.cards().local], !line.has_room_for(next),
                        line.load()};
    };
    rail* best = nullptr;
    for (const auto& [id, each] : rails_) {
      // `pump` deals with a rail that has just failed, and then comes back here.
      if (each.line->failure())
        return;
      if (can_carry(*each.line, order) && (best == nullptr || cost(*each.line) < cost(*best)))
        best = each.line.get();
    }
    if (best == nullptr && !order.failure)
      order.failure = fail(errc::io, "no RDMA card that works has the memory registered");
    if (order.failure)
      --order.open_chunks;
    else if (best->has_room_for(next))
      best->post(next);
    else
      return;
  }
}

void connection::break_with(const error& reason) {
  if (broken_)
    return;
  broken_ = reason;
  const auto give_up = [this](const std::deque<chunk>& chunks) {
    for (const auto& each : chunks) {
      if (!each.order->failure)
        each.order->failure = broken_;
      --each.order->open_chunks;
    }
  };
  for (const auto& [id, each] : rails_) {
    give_up(each.line->in_flight());
    poller_.forget(each.line->descriptor());
  }
  give_up(waiting_);
  waiting_.clear();
  frame_rail_ = nullptr;
  // Nobody sees an order end before the lock is free, and by then the queue pairs are gone.
  rails_.clear();
  progress_.notify_all();
  poller_.interrupt();
}

void connection::shut(const error& reason) {
  const std::lock_guard lock{mutex_};
  break_with(reason);
}

status connection::send(const frame& content) {
  const std::lock_guard lock{mutex_};
  if (broken_)
    return closed_channel();
  TOWPATH_CHECK(frames_.push(content));
  send_packets();
  if (frame_rail_ != nullptr && frame_rail_->failure())
    pump();
  return {};
}

bool connection::is_sending() {
  const std::lock_guard lock{mutex_};
  return frame_rail_ != nullptr && (frames_.has_packets() || frame_rail_->is_sending());
}

card_set connection::cards_in_use(std::size_t most) {
  const std::lock_guard lock{mutex_};
  card_set used;
  // In a new channel, the first request may come before the other rails are proven.
  for (const bool proven : {true, false})
    for (const auto& [id, each] : rails_)
      if (each.line->works() == proven && used.count() < most)
        used.set(each.line->cards().local);
  return used;
}

void connection::start(move_order& order) {
  const std::lock_guard lock{mutex_};
  order.failure = broken_;
  for (std::span rest{order.pieces}; !rest.empty() && !broken_; ++order.open_chunks)
    rest = rest.subspan(waiting_.emplace_back(chunk::first_of(order, rest)).pieces.size());
  pump();
}

bool connection::has_succeeded(const move_order& order) {
  const std::lock_guard lock{mutex_};
  return order.has_ended() && !order.failure;
}

status connection::wait(const move_order& order, const gpu::stop_check& stopped) {
  std::unique_lock lock{mutex_};
  for (auto spin_until = steady_clock::now() + spin_time; !order.has_ended();) {
    lock.unlock();
    if (stopped && stopped())
      return transfer_stopped();
    const bool spinning = steady_clock::now() < spin_until;
    if (spinning)
      std::this_thread::yield();
    lock.lock();
    if (!spinning)
      progress_.wait_for(lock, stop_check_interval, [&order] { return order.has_ended(); });
    if (pump())
      spin_until = steady_clock::now() + spin_time;
  }
  return order.failure ? *order.failure : status{};
}

void connection::cancel(move_order& order) {
  const std::lock_guard lock{mutex_};
  // This runs in destructors, so the error has no message to allocate.
  if (!order.failure)
    order.failure = error{errc::cancelled};
  order.open_chunks -=
      std::erase_if(waiting_, [&order](const chunk& each) { return each.order == &order; });
}

void connection::drain(const move_order& order) {
  std::unique_lock lock{mutex_};
  while (!progress_.wait_for(lock, stop_check_interval, [&order] { return order.has_ended(); })) {
    pump();
    for (const auto& [id, each] : rails_)
      if (std::ranges::count(each.line->in_flight(), &order, &chunk::order) != 0 &&
          steady_clock::now() > each.line->last_progress() + drain_patience)
        each.line->fail_with(
            fail(errc::io, "the RDMA connection on {} has stalled", each.line->name()));
  }
}

move_window::~move_window() {
  for (auto& each : orders_)
    link_.cancel(each);
  for (const auto& each : orders_)
    link_.drain(each);
}

void move_window::push(move_order order) {
  link_.start(orders_.emplace_back(std::move(order)));
}

std::size_t move_window::count_arrived() const {
  const auto has_succeeded = [this](const move_order& each) { return link_.has_succeeded(each); };
  return std::ranges::find_if_not(orders_, has_succeeded) - orders_.begin();
}

status move_window::pop(const gpu::stop_check& stopped) {
  TOWPATH_CHECK(link_.wait(orders_.front(), stopped));
  orders_.pop_front();
  return {};
}

} // namespace towpath::rdma
