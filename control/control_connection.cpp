#include <towpath/control/control_connection.hpp>

#include <towpath/control/control_multiplexer.hpp>
#include <towpath/core/fail.hpp>

#include <caf/io/basp_broker.hpp>
#include <caf/io/middleman.hpp>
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

// A connection with more to read than this lets the others have a turn.
constexpr int reads_per_turn = 50;

/// Carries a broker's bytes through TLS. It is used only on the multiplexer's thread.
class tls_scribe final : public caf::io::scribe {
public:
  tls_scribe(caf::actor_system& system, secure_connection connection,
             std::function<void()> on_closed)
      : scribe(caf::io::connection_handle::from_int(connection.socket.get())),
        backend_(multiplexer::of(system)), connection_(std::move(connection)),
        on_closed_(std::move(on_closed)) {}

  ~tls_scribe() override { on_closed_(); }

  /// CAF's protocol always asks for an exact size.
  void configure_read(caf::io::receive_policy::config config) override {
    wanted_ = config.second;
    if (!watched_)
      add_to_loop();
  }

  /// Shuts both ways, since waiting for a frozen peer's goodbye would hang our own exit.
  void graceful_shutdown() override {
    ::shutdown(socket(), SHUT_RDWR);
    detach(&backend_, false);
  }

  void flush() override {
    // The broker may be in the middle of a message, so it hears of a failure from the next read.
    if (!write_some())
      ::shutdown(socket(), SHUT_RDWR);
    if (watched_ && *watched_ != interest())
      add_to_loop();
  }

  void add_to_loop() override {
    watched_ = interest();
    const caf::intrusive_ptr<tls_scribe> self{this};
    if (!backend_.watch(socket(), *watched_, [self] { self->serve(); }))
      backend_.post([self] { self->io_failure(&self->backend_, net::operation::read); });
  }

  void remove_from_loop() override {
    if (std::exchange(watched_, std::nullopt))
      backend_.forget(socket());
  }

  void ack_writes(bool) override {}
  std::vector<char>& wr_buf() override { return queued_; }
  std::vector<char>& rd_buf() override { return received_; }
  std::string addr() const override { return {}; }
  std::uint16_t port() const override { return 0; }

private:
  int socket() const { return connection_.socket.get(); }

  poller::interest interest() const {
    return written_ < writing_.size() ? poller::interest::both : poller::interest::read;
  }

  void serve() {
    flush();
    if (!guarded([this] { return read_some(); }))
      io_failure(&backend_, net::operation::read);
  }

  status read_some() {
    auto& stream = connection_.stream;
    for (int reads = 0; watched_ && (reads < reads_per_turn || stream.has_buffered()); ++reads) {
      received_.resize(wanted_);
      TOWPATH_TRY(count, stream.read(std::as_writable_bytes(std::span{received_}).subspan(read_)));
      if (count == 0)
        break;
      read_ += count;
      if (read_ == wanted_)
        consume(&backend_, received_.data(), std::exchange(read_, 0));
    }
    return {};
  }

  status write_some() {
    for (;;) {
      // TLS wants the same bytes again after a short write, so new ones wait in the other buffer.
      if (written_ == writing_.size()) {
        writing_.clear();
        writing_.swap(queued_);
        written_ = 0;
      }
      if (writing_.empty())
        return {};
      TOWPATH_TRY(count,
                  connection_.stream.write(std::as_bytes(std::span{writing_}).subspan(written_)));
      if (count == 0)
        return {};
      written_ += count;
    }
  }

  multiplexer& backend_;
  secure_connection connection_;
  std::function<void()> on_closed_;
  std::optional<poller::interest> watched_;
  std::vector<char> received_;
  std::size_t wanted_ = 0;
  std::size_t read_ = 0;
  std::vector<char> queued_;
  std::vector<char> writing_;
  std::size_t written_ = 0;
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
