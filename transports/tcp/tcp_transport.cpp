#include <towpath/transports/tcp/tcp_transport.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/net/acceptor.hpp>
#include <towpath/transports/net/tcp_socket.hpp>
#include <towpath/transports/net/ticket_table.hpp>
#include <towpath/transports/tcp/data_client.hpp>
#include <towpath/transports/tcp/data_server.hpp>
#include <towpath/transports/tcp/frame_link.hpp>
#include <towpath/transports/tcp/transfer_queue.hpp>

#include <sys/socket.h>

namespace towpath::tcp {
namespace {

using gpu::stop_check;

constexpr std::size_t max_data_connections = 32;
constexpr unsigned min_copy_threads = 2;
constexpr unsigned max_copy_threads = 16;

/// All of it is guarded by the transport's mutex. The three links are set once, when it opens.
struct channel_state {
  channel_id id{};
  std::optional<error> closing;
  /// Whether its frame connection has ended, or will never begin.
  bool frames_ended = false;
  std::shared_ptr<frame_link> frames;
  /// Null on the inviting side.
  std::shared_ptr<data_client> data;
  std::shared_ptr<transfer_queue> queue;
  /// The frame connection and the data connections that it serves, so that closing can shut them.
  std::set<std::shared_ptr<stream>> streams;
  std::size_t data_servers = 0;
  std::map<std::uint64_t, std::weak_ptr<exposed_tensor>> exposed;
};

using channel_ptr = std::shared_ptr<channel_state>;

class tcp_transport final : public transport, public std::enable_shared_from_this<tcp_transport> {
public:
  tcp_transport(const transport_config& config, poller events, poller copy_events)
      : tls_{config.credentials, config.require_tls}, exported_(config.exported),
        loop_(std::move(events)), copy_loop_(std::make_shared<event_loop>(std::move(copy_events))),
        tickets_(config.max_peers) {}

  ~tcp_transport() override { tcp_transport::stop(); }

  status listen(const transport_config& config) {
    TOWPATH_TRY(listener, tcp_listen({config.listen_host, config.listen_port}));
    auto address = local_address(listener.get());
    if (!config.advertise_host.empty())
      address.host = config.advertise_host;
    address_ = std::string{tls_.required ? tls_prefix : ""} + address.to_string();
    listener_ = listener.get();
    accept_connections(loop_, std::move(listener),
                       std::bind_front(&tcp_transport::answer_dialer, this));
    return {};
  }

  void start(std::shared_ptr<transport_events> events) override {
    events_ = std::move(events);
    thread_.run([self = shared_from_this()] { self->run(); });
  }

  void stop() override {
    std::unique_lock lock{mutex_};
    if (stopping_.exchange(true))
      return;
    for (const auto& [id, each] : channels_)
      shut(*each, fail(errc::cancelled, "the transport has stopped"));
    // Closing is not enough if a forked child has inherited the descriptor.
    if (listener_ >= 0)
      ::shutdown(listener_, SHUT_RDWR);
    lock.unlock();
    loop_.stop();
    copy_loop_->stop();
    thread_.finish();
    for (auto& each : copy_threads_)
      finish_thread(each);
    loop_.drain();
    copy_loop_->drain();
    lock.lock();
    channels_.clear();
    closed_.clear();
    exported_ = nullptr;
  }

  result<invitation> invite() override {
    const std::lock_guard lock{mutex_};
    if (listener_ < 0 || stopping_)
      return fail(errc::invalid_argument, "this transport does not listen");
    const channel_id id{++last_channel_};
    TOWPATH_TRY(secret, tickets_.issue(id, steady_clock::now()));
    add_channel(id);
    loop_.events().interrupt();
    return invitation{id, {"tcp", address_, secret}};
  }

  result<channel_id> dial(const channel_ticket& ticket) override {
    std::unique_lock lock{mutex_};
    if (stopping_)
      return fail(errc::cancelled, "the transport has stopped");
    const auto made = add_channel(channel_id{++last_channel_});
    lock.unlock();
    loop_.spawn(connect(made, ticket));
    return made->id;
  }

  void close(channel_id channel, const error& reason) override {
    const std::lock_guard lock{mutex_};
    const auto found = channels_.find(channel);
    if (found == channels_.end())
      return;
    if (tickets_.revoke(channel))
      end_frames(found->second, reason);
    else
      shut(*found->second, reason);
  }

  status send(channel_id channel, frame content) override {
    TOWPATH_TRY(open, find(channel));
    return guarded([&] { return open->frames->send(content); });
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

  result<transfer_report> transfer(channel_id channel, const transfer_request& request,
                                   const stop_check& stopped) override {
    TOWPATH_TRY(open, find_dialed(channel));
    return open->data->transfer(request, {nullptr, stopped}).run();
  }

  status pull(channel_id channel, const pull_request& request, const stop_check& stopped) override {
    TOWPATH_TRY(open, find_dialed(channel));
    TOWPATH_CHECK(open->data->pull(request, {nullptr, stopped}).run());
    return {};
  }

  status pull_to_gpu(channel_id channel, const pull_request& request,
                     const stop_check& stopped) override {
    return pull(channel, request, stopped);
  }

  bool is_asynchronous() const override { return true; }

  void start_transfer(channel_id channel, const transfer_request& request,
                      const stop_check& stopped, const transfer_callback& done) override {
    enqueue(channel, &data_client::transfer, request, stopped, done);
  }

  void start_pull(channel_id channel, const pull_request& request, const stop_check& stopped,
                  const transfer_callback& done) override {
    enqueue(channel, &data_client::pull, request, stopped, done);
  }

private:
  result<channel_ptr> find(channel_id channel) {
    const std::lock_guard lock{mutex_};
    const auto found = channels_.find(channel);
    if (found == channels_.end() || !found->second->frames || found->second->closing)
      return closed_channel();
    return found->second;
  }

  result<channel_ptr> find_dialed(channel_id channel) {
    TOWPATH_TRY(open, find(channel));
    if (!open->data)
      return fail(errc::invalid_argument, "the peer exports no memory on this channel");
    return open;
  }

  template <class Method, class Request>
  void enqueue(channel_id channel, Method method, const Request& request, const stop_check& stopped,
               const transfer_callback& done) {
    const auto open = find_dialed(channel);
    if (!open)
      return done(open.error());
    (*open)->queue->add(
        copy_loop(), {std::bind_front(method, (*open)->data, std::cref(request)), stopped, done});
  }

  /// If not one of its threads can start, the event thread does the copying too.
  event_loop& copy_loop() {
    const std::lock_guard lock{mutex_};
    if (copy_threads_.empty() && !stopping_)
      start_copy_threads();
    return copy_threads_.empty() ? loop_ : *copy_loop_;
  }

  void start_copy_threads() {
    const auto wanted = std::clamp(usable_cores(), min_copy_threads, max_copy_threads);
    copy_threads_.reserve(wanted);
    try {
      while (copy_threads_.size() < wanted)
        copy_threads_.push_back(start_thread("towpath-tcp-io", [loop = copy_loop_] {
          while (!loop->has_stopped())
            loop->turn();
        }));
    } catch (const error_exception& problem) {
      note_warning("shortage", "threads",
                   fmt::format("tcp copies on {} of {} threads: {}", copy_threads_.size(), wanted,
                               problem.what()));
    }
  }

  // The callers of the next five hold the mutex.

  channel_ptr add_channel(channel_id id) {
    return channels_[id] = std::make_shared<channel_state>(channel_state{id});
  }

  static void add_stream(channel_state& channel, const std::shared_ptr<stream>& connection) {
    channel.streams.insert(connection);
    if (channel.closing)
      connection->shut();
  }

  /// Whatever serves the channel's connections then fails, and so closes it.
  static void shut(channel_state& channel, const error& reason) {
    if (!channel.closing)
      channel.closing = reason;
    for (const auto& each : channel.streams)
      each->shut();
    if (channel.data)
      channel.data->shut();
  }

  void end_frames(const channel_ptr& channel, const error& reason) {
    shut(*channel, reason);
    channel->frames_ended = true;
    close_if_quiet(channel);
  }

  /// A channel has closed once nothing that its peer sends can reach the arena any more.
  void close_if_quiet(const channel_ptr& channel) {
    if (!channel->frames_ended || channel->data_servers != 0)
      return;
    tickets_.release(channel->id);
    // `channel` may be the table's own entry.
    channels_.erase(closed_.emplace_back(channel)->id);
    loop_.events().interrupt();
  }

  // All but `serve_data` of the rest run on the event thread.

  void run() {
    byte_buffer buffer(64 * kib);
    for (auto deadline = never; !loop_.has_stopped(); deadline = report_closed())
      for (const auto key : loop_.turn(deadline))
        serve_frames(channel_id{key}, buffer);
    events_ = nullptr;
  }

  /// Returns when the next ticket expires.
  time_point report_closed() {
    std::unique_lock lock{mutex_};
    if (stopping_)
      return never;
    for (const auto id : tickets_.take_expired(steady_clock::now()))
      end_frames(channel_ptr{channels_.at(id)}, ticket_table::expiry_error());
    const auto closed = std::exchange(closed_, {});
    const auto deadline = tickets_.next_expiry();
    lock.unlock();
    for (const auto& each : closed)
      if (!stopping_)
        events_->on_closed(each->id, *each->closing);
    return deadline;
  }

  void serve_frames(channel_id id, std::span<std::byte> buffer) {
    std::unique_lock lock{mutex_};
    const auto found = channels_.find(id);
    if (found == channels_.end())
      return;
    const auto channel = found->second;
    lock.unlock();
    const auto served = guarded([&] {
      return channel->frames->serve(buffer, [this, id](frame content) {
        if (!stopping_)
          events_->on_frame(id, std::move(content));
      });
    });
    if (served)
      return;
    channel->frames->stop_watching();
    lock.lock();
    end_frames(channel, served.error());
  }

  /// `data` is null on the inviting side.
  void open(const channel_ptr& channel, const std::shared_ptr<stream>& connection,
            std::shared_ptr<data_client> data) {
    auto frames = std::make_shared<frame_link>(connection, data == nullptr, loop_.events(),
                                               static_cast<std::uint64_t>(channel->id));
    const auto watched = frames->start_watching();
    std::unique_lock lock{mutex_};
    add_stream(*channel, connection);
    if (!watched)
      return end_frames(channel, watched.error());
    channel->frames = std::move(frames);
    channel->queue = data ? std::make_shared<transfer_queue>() : nullptr;
    channel->data = std::move(data);
    lock.unlock();
    if (!stopping_)
      events_->on_opened(channel->id);
  }

  task<status> connect(channel_ptr channel, channel_ticket ticket) {
    waiter waits{&loop_};
    waits.stopped = [this, state = channel.get()] {
      const std::lock_guard lock{mutex_};
      return state->closing.has_value();
    };
    const auto dialed = co_await dial_stream(ticket, role::frames, tls_, waits);
    if (dialed) {
      open(
          channel, dialed->connection,
          std::make_shared<data_client>(std::move(ticket), tls_, dialed->remote,
                                        std::bind_front(&tcp_transport::close, this, channel->id)));
    } else {
      const std::lock_guard lock{mutex_};
      end_frames(channel, dialed.error());
    }
    co_return status{};
  }

  task<status> answer_dialer(unique_fd socket, const waiter& waits) {
    const auto connection = std::make_shared<stream>(std::move(socket));
    const auto hello = co_await read_hello(*connection, tls_, waits);
    const auto channel = admit(connection, hello);
    const auto refusal = channel ? errc{} : errc::unauthenticated;
    const auto shape = channel && exported_ ? exported_->shape() : arena_shape{};
    // Whatever serves the connection next finds out if it has failed.
    const auto answered = co_await send_answer(*connection, refusal, shape, waits);
    if (!channel)
      co_return channel.error();
    if (hello->wanted == role::frames) {
      open(*channel, connection, nullptr);
    } else {
      loop_.events().forget(connection->descriptor());
      auto& copies = copy_loop();
      copies.spawn(serve_data(*channel, connection, copies));
    }
    co_return answered;
  }

  /// The channel that a hello gives its connection a right to.
  result<channel_ptr> admit(const std::shared_ptr<stream>& connection,
                            const result<dialer_hello>& hello) {
    TOWPATH_CHECK(hello);
    const bool for_data = hello->wanted == role::data;
    if (!for_data && hello->wanted != role::frames)
      return fail(errc::protocol, "the peer asked for an unknown kind of connection");
    const std::lock_guard lock{mutex_};
    TOWPATH_TRY(id,
                for_data ? tickets_.find_redeemed(hello->secret) : tickets_.redeem(hello->secret));
    const auto& channel = channels_.at(id);
    if (for_data && (channel->closing || channel->data_servers == max_data_connections))
      return fail(errc::overloaded, "its channel is closing, or has {} data connections",
                  max_data_connections);
    channel->data_servers += for_data ? 1 : 0;
    add_stream(*channel, connection);
    return channel;
  }

  task<status> serve_data(channel_ptr channel, std::shared_ptr<stream> connection,
                          event_loop& loop) {
    const waiter waits{&loop};
    const tensor_finder find_tensor = [this, state = channel.get()](std::uint64_t region) {
      const std::lock_guard lock{mutex_};
      const auto found = state->exposed.find(region);
      return found == state->exposed.end() ? nullptr : found->second.lock();
    };
    // The thread that stops the transport must serve nothing, since a splice could raise SIGPIPE.
    status served;
    while (served && !stopping_)
      served = co_await serve_request(*connection, exported_.get(), find_tensor, waits);
    const std::lock_guard lock{mutex_};
    connection->shut();
    channel->streams.erase(connection);
    --channel->data_servers;
    close_if_quiet(channel);
    co_return served;
  }

  tls_settings tls_;
  std::shared_ptr<arena> exported_;
  std::string address_;
  /// The acceptor owns it.
  int listener_ = -1;
  std::atomic<bool> stopping_{false};
  event_loop loop_;
  std::shared_ptr<transport_events> events_;
  reserved_thread thread_{"towpath-tcp"};
  /// Shared with its threads, one of which may be the one that stops the transport.
  std::shared_ptr<event_loop> copy_loop_;

  /// Never held during an event or a callback. It is taken before the lock of a `data_client`.
  std::mutex mutex_;
  std::vector<std::thread> copy_threads_;
  ticket_table tickets_;
  std::map<channel_id, channel_ptr> channels_;
  /// Those whose `on_closed` is still to come.
  std::vector<channel_ptr> closed_;
  std::uint64_t last_channel_ = 0;
  std::uint64_t last_region_ = 0;
};

} // namespace

result<std::shared_ptr<transport>> make_tcp_transport(const transport_config& config) {
  if (config.require_tls && !config.credentials)
    return fail(errc::invalid_argument, "TLS needs credentials");
  TOWPATH_TRY(events, poller::create());
  TOWPATH_TRY(copy_events, poller::create());
  auto made = std::make_shared<tcp_transport>(config, std::move(events), std::move(copy_events));
  if (config.listen)
    TOWPATH_CHECK(made->listen(config));
  return made;
}

backend tcp_backend() {
  return cpu_transport_backend("tcp", 10, make_tcp_transport);
}

} // namespace towpath::tcp
