#include <towpath/experts/grpc/port.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/grpc/execute.hpp>
#include <towpath/experts/grpc/frames_only.hpp>
#include <towpath/experts/grpc/port_state.hpp>
#include <towpath/transports/net/acceptor.hpp>
#include <towpath/transports/net/tcp_socket.hpp>

#include <atomic>
#include <mutex>

#include <sys/stat.h>

namespace towpath::detail::experts {
namespace {

constexpr rpc::server::limits port_limits{
    .request_bytes = 64 * mib, .buffered_bytes = 256 * mib, .calls_per_connection = 256};

/// Takes work to the port's thread. gRPC's handlers share it, since they may outlive the port.
class mailbox {
public:
  using task = std::function<void(port_state&)>;

  explicit mailbox(poller made) : loop(std::move(made)) {}

  void post(task work) {
    const std::lock_guard lock{mutex_};
    if (closed_)
      return;
    tasks_.push_back(std::move(work));
    loop.events().interrupt();
  }

  std::vector<task> take(bool closing = false) {
    const std::lock_guard lock{mutex_};
    closed_ = closed_ || closing;
    return std::exchange(tasks_, {});
  }

  event_loop loop;

private:
  std::mutex mutex_;
  std::vector<task> tasks_;
  bool closed_ = false;
};

/// It decodes on gRPC's thread, so that requests cannot pile up faster than they are checked.
void read_request(const std::shared_ptr<mailbox>& box, std::uint64_t number,
                  rpc::served_call& call) {
  const auto decode =
      call.method == kit::execute_method ? kit::decode_execute_request : kit::decode_request;
  call.receive([box, number, decode](result<std::string> received) {
    port_state::arrival arrived{nullptr, received.error()};
    if (received) {
      arrived.message = std::make_shared<const std::string>(std::move(*received));
      arrived.wanted = decode(*arrived.message);
    }
    box->post([number, arrived = std::move(arrived)](port_state& state) mutable {
      state.on_request(number, std::move(arrived));
    });
  });
}

void take_call(const std::shared_ptr<mailbox>& box, std::uint64_t number,
               std::shared_ptr<rpc::served_call> taken) {
  box->post([box, number, call = std::move(taken)](port_state& state) {
    call->watch([box, number] { box->post([number](port_state& s) { s.on_ended(number); }); });
    if (state.on_call(number, call, steady_clock::now()))
      read_request(box, number, *call);
  });
}

ino_t identity_of(int descriptor) {
  struct stat facts {};
  return ::fstat(descriptor, &facts) == 0 && S_ISSOCK(facts.st_mode) ? facts.st_ino : 0;
}

class grpc_port final : public frames_only_transport {
public:
  grpc_port(unique_fd listener, std::size_t max_connections, std::shared_ptr<mailbox> box,
            std::unique_ptr<rpc::server> server)
      : listener_(std::move(listener)), max_connections_(max_connections), box_(std::move(box)),
        server_(std::move(server)) {}

  ~grpc_port() override { stop(); }

  void start(std::shared_ptr<transport_events> events) override {
    events_ = std::move(events);
    thread_.run([this] { run(); });
  }

  void stop() override {
    box_->loop.stop();
    thread_.finish();
    box_->loop.drain();
    box_->take(true);
    listener_ = {};
    server_ = nullptr;
    events_ = nullptr;
  }

  result<invitation> invite() override {
    if (invited_.exchange(true))
      return lacking();
    box_->post([this](port_state&) { events_->on_opened(only_channel); });
    return invitation{only_channel};
  }

  status send(channel_id, frame content) override {
    box_->post([content = std::move(content)](port_state& state) {
      state.on_frame(content, steady_clock::now());
    });
    return {};
  }

private:
  void run() {
    port_state state;
    while (!box_->loop.has_stopped()) {
      // Connections wait in the listener's backlog until the host is there.
      if (state.has_catalogue() && listener_)
        accept_connections(box_->loop, std::move(listener_),
                           std::bind_front(&grpc_port::adopt, this));
      box_->loop.turn(state.next_wakeup());
      for (const auto& task : box_->take())
        task(state);
      for (auto& each : state.take_frames(steady_clock::now()))
        events_->on_frame(only_channel, std::move(each));
    }
    state.refuse_all(fail(errc::unreachable, "the node is stopping"));
  }

  /// The port is open to anyone, so there is nothing to authenticate.
  task<status> adopt(unique_fd socket, const waiter&) {
    // gRPC does not say when it closes one, but the descriptor then is no longer that socket.
    if (connections_.size() >= max_connections_)
      std::erase_if(connections_,
                    [](const auto& each) { return identity_of(each.first) != each.second; });
    const bool full = connections_.size() >= max_connections_;
    if (!std::exchange(refusing_, full) && full)
      log(log_level::warning, "the gRPC port refuses connections: it has max_clients, {}",
          max_connections_);
    if (!full) {
      connections_[socket.get()] = identity_of(socket.get());
      server_->adopt(std::move(socket));
    }
    co_return status{};
  }

  unique_fd listener_;
  std::size_t max_connections_;
  std::shared_ptr<mailbox> box_;
  std::unique_ptr<rpc::server> server_;
  std::shared_ptr<transport_events> events_;
  std::map<int, ino_t> connections_;
  bool refusing_ = false;
  std::atomic<bool> invited_{false};
  reserved_thread thread_{"towpath-grpc-in"};
};

} // namespace

result<std::shared_ptr<transport>> open_grpc_port(const std::string& address,
                                                  std::size_t max_connections) {
  TOWPATH_TRY(place, parse_address(address));
  TOWPATH_TRY(listener, tcp_listen(place));
  TOWPATH_TRY(events, poller::create());
  auto box = std::make_shared<mailbox>(std::move(events));
  TOWPATH_TRY(server,
              rpc::server::start(port_limits, [box, last = std::uint64_t{0}](auto call) mutable {
                take_call(box, ++last, std::move(call));
              }));
  log(log_level::info, "the experts are open to anyone at grpc://{}",
      local_address(listener.get()).to_string());
  return std::make_shared<grpc_port>(std::move(listener), max_connections, std::move(box),
                                     std::move(server));
}

} // namespace towpath::detail::experts
