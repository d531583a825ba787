#include <towpath/transports/shm/shm_transport.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/transports/shm/channel_opener.hpp>
#include <towpath/transports/shm/tensor_access.hpp>

#include <algorithm>

namespace towpath::shm {
namespace {

using namespace std::chrono_literals;

// About what waking a sleeping peer and hearing back costs.
constexpr auto spin_time = 100us;

// The spinner yields this often, in case the peer is waiting for this very core.
constexpr auto selfish_spin_time = 5us;

// A busy poller still looks at its sockets this often.
constexpr auto longest_turn = 1ms;

constexpr int frames_per_turn = 16;

/// The key under which a channel's socket is watched. That of its peer's process is one more.
constexpr std::uint64_t socket_key(channel_id channel) {
  return static_cast<std::uint64_t>(channel) * 2;
}

class shm_transport final : public transport, public std::enable_shared_from_this<shm_transport> {
public:
  shm_transport(const transport_config& config, poller events)
      : exported_(config.exported), read_peer_memory_(config.read_peer_memory),
        loop_(std::move(events)), opener_(config, loop_) {}

  ~shm_transport() override {
    opener_.shut();
    loop_.drain();
  }

  status listen() { return opener_.listen(); }

  void start(std::shared_ptr<transport_events> events) override {
    events_ = std::move(events);
    thread_.run([self = shared_from_this()] { self->run(); });
  }

  void stop() override {
    loop_.stop();
    thread_.finish();
  }

  result<invitation> invite() override { return opener_.invite(); }
  result<channel_id> dial(const channel_ticket& ticket) override { return opener_.dial(ticket); }

  void close(channel_id channel, const error& reason) override {
    opener_.cancel(channel, reason);
    const std::lock_guard lock{table_mutex_};
    to_close_.try_emplace(channel, reason);
    loop_.events().interrupt();
  }

  status send(channel_id channel, frame content) override {
    TOWPATH_TRY(open, find(channel));
    return guarded([&] { return open->send(std::move(content)); });
  }

  result<transfer_report> transfer(channel_id channel, const transfer_request& request,
                                   const std::function<bool()>& stopped) override {
    TOWPATH_TRY(open, find(channel));
    if (open->remote() == nullptr)
      return fail(errc::invalid_argument, "the peer exports no memory on this channel");
    return open->remote()->transfer(request, stopped);
  }

  result<exposure> expose(channel_id, const tensor_view& tensor) override {
    if (gpu::holds(tensor))
      return needs_staging();
    TOWPATH_TRY(remote, describe_tensor(tensor, exported_.lock().get()));
    return exposure{std::move(remote)};
  }

  status pull(channel_id channel, const pull_request& request,
              const std::function<bool()>& stopped) override {
    TOWPATH_TRY(open, find(channel));
    return pull_tensor(request, open->remote(), read_peer_memory_ ? open->peer_id() : 0, stopped);
  }

  status pull_to_gpu(channel_id channel, const pull_request& request,
                     const std::function<bool()>& stopped) override {
    if (!is_in_arena(request.source))
      return transport::pull_to_gpu(channel, request, stopped);
    TOWPATH_TRY(open, find(channel));
    return upload_from_arena(request, open->remote(), stopped);
  }

  result<mapped_tensor> map(channel_id channel, const remote_tensor& tensor) override {
    TOWPATH_TRY(open, find(channel));
    TOWPATH_TRY(mapped, map_privately(tensor, open->remote(), open->remote_file()));
    // The sender reuses the bytes once the link has closed.
    return mapped_tensor{std::move(mapped.view),
                         std::make_shared<std::pair<std::shared_ptr<link>, std::shared_ptr<void>>>(
                             open, std::move(mapped.hold))};
  }

  bool maps_arenas() const override { return true; }

  std::shared_ptr<const arena> peer_arena(channel_id channel) override {
    const auto open = find(channel);
    if (!open || (*open)->remote() == nullptr)
      return nullptr;
    return {*open, (*open)->remote()};
  }

  void poll_briefly(const std::function<bool()>& done) override { attend(done); }

  result<std::shared_ptr<link>> find(channel_id channel) {
    const std::lock_guard lock{table_mutex_};
    const auto found = links_.find(channel);
    if (found == links_.end())
      return closed_channel();
    return found->second;
  }

private:
  void run() {
    auto deadline = never;
    while (!loop_.has_stopped()) {
      deadline = housekeep(loop_.turn(deadline));
      attend([this] { return loop_.has_stopped(); });
    }
    opener_.shut();
    loop_.drain();
    const std::scoped_lock locks{event_mutex_, table_mutex_};
    serving_.clear();
    links_.clear();
    events_ = nullptr;
  }

  /// Opens and closes channels. Returns when to come back.
  time_point housekeep(const std::vector<std::uint64_t>& ready) {
    const std::lock_guard delivering{event_mutex_};
    for (const auto key : ready) {
      const channel_id channel{key / 2};
      if (const auto open = find(channel))
        if (key != socket_key(channel) || !(*open)->drain_socket())
          on_peer_gone(channel, **open);
    }
    std::unique_lock lock{table_mutex_};
    const auto to_close = std::exchange(to_close_, {});
    lock.unlock();
    auto [outcomes, deadline] = opener_.take_outcomes(steady_clock::now());
    for (auto& [channel, opened] : outcomes)
      if (opened)
        serve(channel, std::move(*opened));
      else
        events_->on_closed(channel, opened.error());
    for (const auto& [channel, reason] : to_close)
      begin_close(channel, reason);
    return deadline;
  }

  void serve(channel_id channel, std::shared_ptr<link> open) {
    if (const auto watched = loop_.events().watch(open->socket(), socket_key(channel)); !watched)
      return finish_close(channel, *open, watched.error());
    // The socket tells of the peer's death too, unless a forked child keeps it open.
    if (open->peer_process() >= 0)
      static_cast<void>(loop_.events().watch(open->peer_process(), socket_key(channel) + 1));
    serving_.emplace(channel, open);
    {
      const std::lock_guard lock{table_mutex_};
      links_.emplace(channel, std::move(open));
    }
    events_->on_opened(channel);
  }

  void on_peer_gone(channel_id channel, link& open) {
    // What it sent before it left still counts, and is at most one ring's worth.
    for (std::size_t turn = 0; turn < frame_pipe::ring_bytes / frames_per_turn; ++turn)
      if (!serving_.contains(channel) || !deliver(channel, open))
        break;
    finish_close(channel, open,
                 fail(errc::peer_lost, "the peer has closed the connection or died"));
  }

  void begin_close(channel_id channel, const error& reason) {
    const auto served = serving_.extract(channel);
    if (served.empty())
      return;
    if (!served.mapped()->invited_peer())
      return finish_close(channel, *served.mapped(), reason);
    // The peer still maps the arena, so the channel ends only when the peer lets go.
    served.mapped()->hang_up();
    hung_up_.emplace(channel, reason);
  }

  void finish_close(channel_id channel, link& open, const error& reason) {
    loop_.events().forget(open.socket());
    loop_.events().forget(open.peer_process());
    serving_.erase(channel);
    {
      const std::lock_guard lock{table_mutex_};
      links_.erase(channel);
    }
    opener_.release(channel);
    const auto earlier = hung_up_.extract(channel);
    events_->on_closed(channel, earlier.empty() ? reason : earlier.mapped());
  }

  /// Returns whether anything moved.
  bool deliver(channel_id channel, link& open) {
    int turns = 0;
    for (; turns < frames_per_turn && open.has_work(); ++turns) {
      auto next = guarded([&open] { return open.pump(); });
      if (!next) {
        close(channel, next.error());
        return false;
      }
      if (*next)
        events_->on_frame(channel, std::move(**next));
    }
    return turns != 0;
  }

  /// Serves the rings until `done`, or until they have been quiet for a moment. While any thread
  /// does this, peers need not wake the poller.
  void attend(const std::function<bool()>& done) {
    std::unique_lock lock{event_mutex_};
    if (attending_++ == 0)
      set_asleep(false);
    const auto start = steady_clock::now();
    bool busy = false;
    for (auto last_work = start, last_yield = start; !busy;) {
      bool moved = false;
      for (const auto& [channel, open] : serving_)
        moved = deliver(channel, *open) || moved;
      const auto now = steady_clock::now();
      if (moved)
        last_work = now;
      if (done() || now - last_work > spin_time)
        break;
      busy = now - start > longest_turn;
      lock.unlock();
      if (now - std::max(last_work, last_yield) > selfish_spin_time || usable_cores() == 1) {
        std::this_thread::yield();
        last_yield = now;
      }
      lock.lock();
    }
    if (--attending_ != 0)
      return;
    set_asleep(true);
    if (busy ||
        std::ranges::any_of(serving_, [](const auto& each) { return each.second->has_work(); }))
      loop_.events().interrupt();
  }

  void set_asleep(bool asleep) {
    for (const auto& [channel, open] : serving_)
      open->set_asleep(asleep);
  }

  std::weak_ptr<arena> exported_;
  bool read_peer_memory_;
  event_loop loop_;
  channel_opener opener_;
  reserved_thread thread_{"towpath-shm"};

  /// Held while events are delivered, and taken before `table_mutex_`.
  std::mutex event_mutex_;
  std::shared_ptr<transport_events> events_;
  std::map<channel_id, std::shared_ptr<link>> serving_;
  std::map<channel_id, error> hung_up_;
  int attending_ = 0;

  std::mutex table_mutex_;
  std::map<channel_id, std::shared_ptr<link>> links_;
  std::map<channel_id, error> to_close_;
};

} // namespace

result<std::shared_ptr<transport>> make_shm_transport(const transport_config& config) {
  TOWPATH_TRY(events, poller::create());
  auto made = std::make_shared<shm_transport>(config, std::move(events));
  TOWPATH_CHECK(made->listen());
  return made;
}

std::shared_ptr<void> keep_open(transport& path, channel_id channel) {
  auto* own = dynamic_cast<shm_transport*>(&path);
  const auto open = own != nullptr ? own->find(channel) : closed_channel();
  return open ? *open : nullptr;
}

backend shm_backend() {
  return cpu_transport_backend("shm", 100, make_shm_transport);
}

} // namespace towpath::shm
