#include <towpath/control/control_system.hpp>

#include <towpath/control/control_protocol.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/thread.hpp>

#include <caf/io/basp_broker.hpp>
#include <caf/io/middleman.hpp>
#include <caf/io/network/default_multiplexer.hpp>
#include <caf/io/network/stream_impl.hpp>
#include <caf/io/scribe.hpp>
#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

#include <sys/socket.h>

namespace towpath {
namespace {

namespace net = caf::io::network;
using namespace std::chrono_literals;

constexpr std::size_t max_connections = 512;

// CAF looks a published actor up by port, although the connection is not its own.
constexpr std::uint16_t nominal_port = 1;

/// The reads and writes of a CAF stream, through TLS.
struct tls_policy {
  explicit tls_policy(tls_stream secured) : stream(std::move(secured)) {}

  static net::rw_state report(const result<std::size_t>& moved, std::size_t& count) {
    count = moved ? *moved : 0;
    return moved ? net::rw_state::success : net::rw_state::failure;
  }

  net::rw_state read_some(std::size_t& count, net::native_socket, void* into, std::size_t size) {
    return report(stream.read({static_cast<std::byte*>(into), size}), count);
  }

  net::rw_state write_some(std::size_t& count, net::native_socket, const void* from,
                           std::size_t size) {
    return report(stream.write({static_cast<const std::byte*>(from), size}), count);
  }

  bool must_read_more(net::native_socket, std::size_t) const { return stream.has_buffered(); }

  tls_stream stream;
};

class tls_scribe final : public caf::io::scribe {
public:
  tls_scribe(caf::actor_system& system, secure_connection connection,
             std::atomic<std::size_t>& count)
      : scribe(net::conn_hdl_from_socket(connection.socket.get())), count_(count),
        stream_(static_cast<net::default_multiplexer&>(system.middleman().backend()),
                connection.socket.release(), std::move(connection.stream)) {
    ++count_;
  }

  ~tls_scribe() override { --count_; }

  void configure_read(caf::io::receive_policy::config config) override {
    stream_.configure_read(config);
    if (!std::exchange(launched_, true))
      stream_.start(this);
  }

  /// Shuts both ways, since waiting for a frozen peer's goodbye would hang our own exit.
  void graceful_shutdown() override {
    ::shutdown(stream_.fd(), SHUT_RDWR);
    detach(&stream_.backend(), false);
  }

  void ack_writes(bool enable) override { stream_.ack_writes(enable); }
  std::vector<char>& wr_buf() override { return stream_.wr_buf(); }
  std::vector<char>& rd_buf() override { return stream_.rd_buf(); }
  void flush() override { stream_.flush(this); }
  std::string addr() const override { return {}; }
  std::uint16_t port() const override { return 0; }
  void add_to_loop() override { stream_.activate(this); }
  void remove_from_loop() override { stream_.passivate(); }

private:
  std::atomic<std::size_t>& count_;
  bool launched_ = false;
  net::stream_impl<tls_policy> stream_;
};

caf::actor network_broker(caf::actor_system& system) {
  return system.middleman().named_broker<caf::io::basp_broker>(caf::atom("BASP"));
}

/// CAF starts an actor for remote spawning for every peer it has ever met, and keeps them all.
void drop_spawn_helpers(caf::actor_system& system) {
  system.middleman().backend().post([broker = network_broker(system)] {
    auto* self = static_cast<caf::io::basp_broker*>(caf::actor_cast<caf::abstract_actor*>(broker));
    for (const auto& [node, helper] : std::exchange(self->spawn_servers, {}))
      caf::anon_send_exit(helper, caf::exit_reason::kill);
  });
}

/// CAF never closes a broker's mailbox, so a heartbeat that came as it ended would leak it.
void end_broker(caf::actor_system& system) {
  system.middleman().backend().post([broker = network_broker(system)] {
    auto* self = static_cast<caf::io::basp_broker*>(caf::actor_cast<caf::abstract_actor*>(broker));
    self->context(&self->system().middleman().backend());
    self->quit();
    self->finalize();
    self->scheduled_actor::cleanup({}, self->context()); // NOLINT(bugprone-parent-virtual-call)
  });
}

/// CAF takes a zero timeout for none at all.
caf::timespan time_until(time_point deadline) {
  return std::max<caf::timespan>(deadline - steady_clock::now(), 1ms);
}

error control_failure(caf::actor_system& system, const caf::error& cause) {
  if (cause == caf::sec::request_timeout)
    return fail(errc::timeout, "it does not answer");
  return fail(errc::peer_lost, "it closed the connection: {}", system.render(cause));
}

} // namespace

control_system::control_system(role which) {
  // Work stealing polls, which slows waking and burns CPU while idle.
  config_.set("scheduler.policy", caf::atom("sharing"));
  config_.set("scheduler.max-threads", which == role::client ? 1 : 2);
  if (which != role::embedded) {
    config_.load<caf::io::middleman>();
    config_.set("middleman.workers", 0);
    msg::register_wire_types(config_);
  }
  if (which != role::embedded) {
    // A client's keep a long call alive, and are rare, since a tick drops a pending handshake.
    config_.set("middleman.heartbeat-interval", caf::timespan{which == role::server ? 1s : 5s});
    config_.set("middleman.connection-timeout", caf::timespan{10s});
  }
  const signals_blocked inherited;
  system_ = std::make_unique<caf::actor_system>(config_);
  // These would let a peer spawn actors and read our settings.
  system_->registry().erase(caf::atom("SpawnServ"));
  system_->registry().erase(caf::atom("ConfigServ"));
}

control_system::~control_system() {
  if (!system_->has_middleman())
    return;
  system_->await_all_actors_done();
  end_broker(*system_);
}

void control_system::publish(secure_connection connection, const gateway_actor& gateway) {
  if (connections_ >= max_connections)
    return;
  drop_spawn_helpers(*system_);
  caf::anon_send(network_broker(*system_), caf::publish_atom_v,
                 caf::io::scribe_ptr{
                     caf::make_counted<tls_scribe>(*system_, std::move(connection), connections_)},
                 nominal_port, caf::actor_cast<caf::strong_actor_ptr>(gateway),
                 std::set<std::string>{});
}

result<gateway_actor> control_system::connect(secure_connection connection, time_point deadline) {
  result<gateway_actor> gateway = fail(errc::protocol, "it is no Towpath node");
  const leaves_no_hold scope;
  const caf::scoped_actor self{*system_};
  self->request(network_broker(*system_), time_until(deadline), caf::connect_atom_v,
                caf::io::scribe_ptr{
                    caf::make_counted<tls_scribe>(*system_, std::move(connection), connections_)},
                nominal_port)
      .receive(
          [&](const caf::node_id&, const caf::strong_actor_ptr& published,
              const std::set<std::string>&) {
            if (published)
              gateway = caf::actor_cast<gateway_actor>(published);
          },
          [&](const caf::error& cause) { gateway = control_failure(*system_, cause); });
  return gateway;
}

result<std::string> control_system::call(const gateway_actor& gateway, const std::string& verb,
                                         time_point deadline, const std::string& request) {
  result<std::string> body;
  const leaves_no_hold scope;
  const caf::scoped_actor self{*system_};
  self->request(gateway, time_until(deadline),
                msg::control_request{control::version, verb, request})
      .receive(
          [&](msg::control_reply& reply) {
            if (reply.code == 0)
              body = std::move(reply.body);
            else
              body = error{static_cast<errc>(reply.code), std::move(reply.body)};
          },
          [&](const caf::error& cause) { body = control_failure(*system_, cause); });
  return body;
}

} // namespace towpath
