#include <towpath/control/control_connection.hpp>

#include <caf/io/basp_broker.hpp>
#include <caf/io/middleman.hpp>
#include <caf/io/network/default_multiplexer.hpp>
#include <caf/io/network/stream_impl.hpp>
#include <caf/io/scribe.hpp>
#include <caf/send.hpp>

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

namespace towpath::control {
namespace {

namespace net = caf::io::network;
using namespace std::chrono_literals;

constexpr caf::timespan heartbeat_interval = 1s;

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
             std::function<void()> on_closed)
      : scribe(net::conn_hdl_from_socket(connection.socket.get())),
        on_closed_(std::move(on_closed)),
        stream_(static_cast<net::default_multiplexer&>(system.middleman().backend()),
                connection.socket.release(), std::move(connection.stream)) {}

  ~tls_scribe() override { on_closed_(); }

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
  std::function<void()> on_closed_;
  bool launched_ = false;
  net::stream_impl<tls_policy> stream_;
};

/// CAF's protocol on one connection. The middleman's own broker would merge two connections between
/// the same processes, which have other ports, credentials and lifetimes here, and would pass
/// messages on from one peer to another.
class connection_broker final : public caf::io::basp_broker {
public:
  connection_broker(caf::actor_config& config, caf::actor_addr owner, duration max_silence)
      : basp_broker(config), owner_(std::move(owner)), max_silence_(max_silence) {}

  caf::behavior make_behavior() override {
    auto protocol = basp_broker::make_behavior();
    set_down_handler([this](const caf::down_msg&) { quit(); });
    if (const auto owner = caf::actor_cast<caf::actor>(owner_))
      monitor(owner);
    else
      quit();
    return protocol;
  }

  void on_exit() override {
    demonitor(owner_);
    basp_broker::on_exit();
  }

  /// CAF never closes a broker's mailbox, so a heartbeat that came as it ended would leak it.
  bool cleanup(caf::error&& reason, caf::execution_unit* host) override {
    close_all();
    // NOLINTNEXTLINE(bugprone-parent-virtual-call)
    return scheduled_actor::cleanup(std::move(reason), host);
  }

  /// Heartbeats start only now, since their first tick would drop a pending handshake. CAF's own
  /// version of this would set up remote spawning.
  void learned_new_node_directly(const caf::node_id&, bool) override {
    const auto first = clock().now() + heartbeat_interval;
    scheduled_send(this, first, caf::tick_atom_v, first, heartbeat_interval,
                   caf::timespan{max_silence_});
  }

  void learned_new_node_indirectly(const caf::node_id&) override {}

  /// The connection ends with its owner, which tells the peer all that it needs.
  void proxy_announced(const caf::node_id&, caf::actor_id) override {}

private:
  caf::actor_addr owner_;
  duration max_silence_;
};

} // namespace

brokered_connection adopt_connection(secure_connection connection, const caf::actor& owner,
                                     duration max_silence, std::shared_ptr<void> slot) {
  // A machine that has gone acknowledges no heartbeat. One whose process hangs still does.
  const unsigned milliseconds = longest_silence / 1ms;
  ::setsockopt(connection.socket.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &milliseconds,
               sizeof milliseconds);
  auto& system = owner->home_system();
  caf::actor_config config{&system.middleman().backend()};
  const auto broker = system.spawn_class<connection_broker, caf::no_spawn_options>(
      config, owner.address(), max_silence);
  const auto end_broker = [weak = broker.address(), slot = std::move(slot)] {
    if (const auto alive = caf::actor_cast<caf::actor>(weak))
      caf::anon_send_exit(alive, caf::exit_reason::user_shutdown);
  };
  return {broker, caf::make_counted<tls_scribe>(system, std::move(connection), end_broker)};
}

} // namespace towpath::control
