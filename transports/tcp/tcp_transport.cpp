#include <towpath/transports/tcp/tcp_transport.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/thread_group.hpp>
#include <towpath/core/random.hpp>
#include <towpath/transports/net/tcp_socket.hpp>
#include <towpath/transports/tcp/data_link.hpp>
#include <towpath/transports/tcp/frame_link.hpp>
#include <towpath/transports/tcp/handshake.hpp>

#include <algorithm>
#include <set>

#include <sys/socket.h>

namespace towpath::tcp {
namespace {

using namespace std::chrono_literals;

constexpr auto ticket_lifetime = 10s;
constexpr auto hello_timeout = 5s;
constexpr std::size_t max_strangers = 64;
constexpr std::size_t max_data_connections = 32;

/// All of it is guarded by the transport's mutex.
struct channel_state {
  channel_id id{};
  bool inviter = false;
  channel_ticket ticket;
  /// An invitation's end, until it is taken up.
  time_point expires = never;
  std::optional<error> closing;
  std::shared_ptr<frame_link> frames;
  arena_shape remote;
  /// Every connection in use, so that closing can shut them.
  std::set<std::shared_ptr<stream>> streams;
  std::vector<std::shared_ptr<stream>> idle;
  std::size_t data_servers = 0;
  std::map<std::uint64_t, std::weak_ptr<exposed_tensor>> exposed;
};

using channel_ptr = std::shared_ptr<channel_state>;

class tcp_transport final : public transport {
public:
  tcp_transport(transport_config config, unique_fd listener)
      : config_(std::move(config)), listener_(std::move(listener)) {}

  ~tcp_transport() override { tcp_transport::stop(); }

  void start(std::shared_ptr<transport_events> events) override {
    events_ = std::move(events);
    if (listener_)
      threads_.start("towpath-accept", [this] { accept_all(); });
  }

  void stop() override {
    {
      const std::lock_guard lock{mutex_};
      stopping_ = true;
      for (const auto& [id, each] : channels_)
        shut(*each, fail(errc::cancelled, "the transport has stopped"));
      for (const auto& each : strangers_)
        each->shut();
      if (listener_)
        ::shutdown(listener_.get(), SHUT_RDWR);
    }
    threads_.join();
    events_ = nullptr;
    const std::lock_guard lock{mutex_};
    channels_.clear();
    config_.exported = nullptr;
  }

  result<invitation> invite() override {
    const std::lock_guard lock{mutex_};
    if (!listener_ || stopping_)
      return fail(errc::invalid_argument, "this transport does not listen");
    if (static_cast<std::size_t>(std::ranges::count_if(
            channels_, [](const auto& each) { return each.second->inviter; })) >= config_.max_peers)
      return fail(errc::overloaded,
                  "{} clients are connected, which is the limit; raise max_clients",
                  config_.max_peers);
    auto address = local_address(listener_.get());
    if (!config_.advertise_host.empty())
      address.host = config_.advertise_host;
    const auto made = add_channel(
        true, {"tcp", std::string{config_.require_tls ? tls_prefix : ""} + address.to_string(),
               random_token(secret_bytes)});
    made->expires = steady_clock::now() + ticket_lifetime;
    threads_.start("towpath-tcp", [this, made] { await_guest(made); });
    return invitation{made->id, made->ticket};
  }

  result<channel_id> dial(const channel_ticket& ticket) override {
    const std::lock_guard lock{mutex_};
    if (stopping_)
      return fail(errc::cancelled, "the transport has stopped");
    const auto made = add_channel(false, ticket);
    threads_.start("towpath-tcp", [this, made] { connect(made); });
    return made->id;
  }

  void close(channel_id channel, const error& reason) override {
    const std::lock_guard lock{mutex_};
    if (const auto found = channels_.find(channel); found != channels_.end())
      shut(*found->second, reason);
  }

  status send(channel_id channel, frame content) override {
    TOWPATH_TRY(open, find(channel));
    return open->frames->send(content);
  }

  result<transfer_report> transfer(channel_id channel, const transfer_request& request,
                                   const stop_check& stopped) override {
    TOWPATH_TRY(open, find(channel));
    const auto move = [&](transfer_direction direction, std::span<const remote_range> ranges,
                          std::span<std::byte> local) {
      auto moved = with_data_connection(*open, stopped, [&](stream& connection) {
        return request_ranges(connection, direction, ranges, local, stopped);
      });
      // Its bytes may still land. Closing keeps the peer from reusing the space before they have.
      if (!moved && direction == transfer_direction::write)
        close(channel, fail(errc::io, "a write was cut short: {}", moved.error().message));
      return moved;
    };
    const auto read = [&](std::span<const remote_range> ranges, const auto& consume) {
      return with_data_connection(*open, stopped, [&](stream& connection) {
        return stream_records(connection, ranges, consume, stopped);
      });
    };
    return ranged_transfer(open->remote, request, move, stopped, read);
  }

  result<exposure> expose(channel_id channel, const tensor_view& tensor) override {
    if (gpu::holds(tensor))
      return needs_staging();
    if (!has_long_runs(tensor))
      return fail(errc::not_implemented, "the tensor's runs are too short to be sent in place");
    TOWPATH_TRY(open, find(channel));
    const auto exposed = std::make_shared<exposed_tensor>(tensor);
    const std::lock_guard lock{mutex_};
    if (++last_region_ % 64 == 0 || open->exposed.size() < 64)
      std::erase_if(open->exposed, [](const auto& each) { return each.second.expired(); });
    open->exposed.emplace(last_region_, exposed);
    return exposure{{last_region_, 0, tensor.type, tensor.shape, tensor.strides},
                    std::shared_ptr<void>{nullptr, [exposed](void*) { exposed->withdraw(); }}};
  }

  status pull(channel_id channel, const pull_request& request, const stop_check& stopped) override {
    TOWPATH_TRY(open, find(channel));
    return with_data_connection(*open, stopped, [&](stream& connection) {
      return request_pull(connection, request, stopped);
    });
  }

private:
  channel_ptr add_channel(bool inviter, channel_ticket ticket) {
    const channel_id id{++last_channel_};
    return channels_[id] =
               std::make_shared<channel_state>(channel_state{id, inviter, std::move(ticket)});
  }

  result<channel_ptr> find(channel_id channel) {
    const std::lock_guard lock{mutex_};
    const auto found = channels_.find(channel);
    if (found == channels_.end() || !found->second->frames || found->second->closing)
      return fail(errc::peer_lost, "the channel is closed");
    return found->second;
  }

  void shut(channel_state& channel, const error& reason) {
    if (!channel.closing)
      channel.closing = reason;
    for (const auto& each : channel.streams)
      each->shut();
    changed_.notify_all();
  }

  /// The caller holds the mutex.
  static void enrol(channel_state& channel, const std::shared_ptr<stream>& connection) {
    channel.streams.insert(connection);
    if (channel.closing)
      connection->shut();
  }

  template <class Work>
  status with_data_connection(channel_state& channel, const stop_check& stopped, Work work) {
    std::unique_lock lock{mutex_};
    if (channel.idle.empty()) {
      lock.unlock();
      TOWPATH_TRY(dialed, dial_stream(channel.ticket, role::data, config_, stopped));
      lock.lock();
      enrol(channel, channel.idle.emplace_back(dialed.connection));
    }
    const auto connection = std::move(channel.idle.back());
    channel.idle.pop_back();
    lock.unlock();
    auto outcome = work(*connection);
    lock.lock();
    if (outcome) {
      channel.idle.push_back(connection);
    } else {
      connection->shut();
      channel.streams.erase(connection);
    }
    return outcome;
  }

  template <class Event>
  void report(Event event) {
    const std::lock_guard lock{event_mutex_};
    if (!stopping_)
      event(*events_);
  }

  void connect(const channel_ptr& channel) {
    const auto dialed = dial_stream(channel->ticket, role::frames, config_, [&] {
      const std::lock_guard lock{mutex_};
      return channel->closing.has_value();
    });
    if (!dialed)
      return finish(channel, dialed.error());
    {
      const std::lock_guard lock{mutex_};
      enrol(*channel, dialed->connection);
      channel->remote = dialed->remote;
      channel->frames = std::make_shared<frame_link>(dialed->connection, false);
    }
    run(channel);
  }

  void await_guest(const channel_ptr& channel) {
    std::unique_lock lock{mutex_};
    changed_.wait_until(lock, time_point{channel->expires},
                        [&] { return channel->frames || channel->closing; });
    const bool came = channel->frames != nullptr;
    if (!came)
      shut(*channel, fail(errc::timeout, "the peer did not open the channel in time"));
    lock.unlock();
    if (came)
      run(channel);
    else
      finish(channel, {});
  }

  void run(const channel_ptr& channel) {
    report([&](transport_events& events) { events.on_opened(channel->id); });
    finish(channel, channel->frames->run([&](frame content) {
      report([&](transport_events& events) { events.on_frame(channel->id, std::move(content)); });
    }));
  }

  void finish(const channel_ptr& channel, const error& reason) {
    std::unique_lock lock{mutex_};
    shut(*channel, reason);
    changed_.wait(lock, [&] { return channel->data_servers == 0; });
    channels_.erase(channel->id);
    lock.unlock();
    report([&](transport_events& events) { events.on_closed(channel->id, *channel->closing); });
  }

  void accept_all() {
    while (wait_ready(listener_.get(), false, never) && !stopping_) {
      unique_fd socket{::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)};
      if (!socket) {
        // Out of descriptors, the listener stays readable; without a pause the loop would spin.
        std::this_thread::sleep_for(10ms);
        continue;
      }
      const auto connection = std::make_shared<stream>(std::move(socket));
      const std::lock_guard lock{mutex_};
      if (strangers_.size() == max_strangers) {
        strangers_.front()->shut();
        strangers_.erase(strangers_.begin());
      }
      strangers_.push_back(connection);
      threads_.start("towpath-tcp", [this, connection] { greet(connection); });
    }
  }

  void greet(const std::shared_ptr<stream>& connection) {
    const stop_check late = [this, deadline = steady_clock::now() + hello_timeout] {
      return stopping_ || steady_clock::now() >= deadline;
    };
    const auto hello = read_hello(*connection, config_, late);
    const auto channel = admit(connection, hello);
    const auto welcomed =
        send_welcome(*connection, channel ? errc{} : errc::unauthenticated,
                     channel && config_.exported ? config_.exported->shape() : arena_shape{}, late);
    if (!channel)
      return log(log_level::debug, "refused a tcp connection: {}",
                 hello ? "no valid ticket" : hello.error().message);
    const auto find_tensor = [&](std::uint64_t region) {
      const std::lock_guard lock{mutex_};
      const auto found = channel->exposed.find(region);
      return found == channel->exposed.end() ? nullptr : found->second.lock();
    };
    while (welcomed && hello->wanted == role::data &&
           serve_request(*connection, config_.exported.get(), find_tensor)) {
    }
    const std::lock_guard lock{mutex_};
    if (hello->wanted == role::data) {
      connection->shut();
      channel->streams.erase(connection);
      --channel->data_servers;
    } else {
      channel->frames = std::make_shared<frame_link>(connection, true);
    }
    changed_.notify_all();
  }

  /// The channel that a stranger's hello gives it a right to, or null.
  channel_ptr admit(const std::shared_ptr<stream>& connection, const result<greeting>& hello) {
    const std::lock_guard lock{mutex_};
    std::erase(strangers_, connection);
    for (const auto& [id, each] : channels_) {
      if (!hello || !each->inviter || each->closing ||
          !same_secret(each->ticket.secret, hello->secret))
        continue;
      const bool taken = each->expires == never;
      if (hello->wanted == role::data ? !taken || each->data_servers == max_data_connections
                                      : taken || hello->wanted != role::frames)
        return nullptr;
      each->expires = never;
      each->data_servers += hello->wanted == role::data ? 1 : 0;
      enrol(*each, connection);
      return each;
    }
    return nullptr;
  }

  transport_config config_;
  unique_fd listener_;
  std::atomic<bool> stopping_{false};
  std::mutex event_mutex_;
  std::shared_ptr<transport_events> events_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<channel_id, channel_ptr> channels_;
  std::vector<std::shared_ptr<stream>> strangers_;
  std::uint64_t last_channel_ = 0;
  std::uint64_t last_region_ = 0;
  thread_group threads_;
};

} // namespace

result<std::shared_ptr<transport>> make_tcp_transport(const transport_config& config) {
  if (config.require_tls && !config.credentials)
    return fail(errc::invalid_argument, "TLS needs credentials");
  if (!config.listen)
    return std::make_shared<tcp_transport>(config, unique_fd{});
  TOWPATH_TRY(listener, tcp_listen({config.listen_host, 0}));
  return std::make_shared<tcp_transport>(config, std::move(listener));
}

backend tcp_backend() {
  return cpu_transport_backend("tcp", 10, make_tcp_transport);
}

} // namespace towpath::tcp
