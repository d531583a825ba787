#include <towpath/control/control_client.hpp>

#include <towpath/actors/service_actor.hpp>
#include <towpath/control/control_connection.hpp>
#include <towpath/control/control_endpoint.hpp>
#include <towpath/control/control_multiplexer.hpp>
#include <towpath/control/control_system.hpp>
#include <towpath/control/control_wire.hpp>
#include <towpath/control/secure_connect.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/messages/signatures.hpp>
#include <towpath/transports/net/tcp_socket.hpp>

#include <caf/send.hpp>

namespace towpath {
namespace {

struct outgoing_call {
  control::request request;
  time_point deadline;
  control::responder then;
};

/// What a step of connecting has given.
template <class T>
struct step_ended {
  std::shared_ptr<result<T>> outcome;
};

using connect_ended = step_ended<unique_fd>;
using securing_ended = step_ended<secure_connection>;

template <class T>
task<status> report_step(task<result<T>> step, caf::actor owner) {
  auto outcome = co_await step;
  caf::anon_send(owner, step_ended<T>{std::make_shared<result<T>>(std::move(outcome))});
  co_return status{};
}

} // namespace
} // namespace towpath

TOWPATH_LOCAL_MESSAGE(outgoing_call)
TOWPATH_LOCAL_MESSAGE(connect_ended)
TOWPATH_LOCAL_MESSAGE(securing_ended)

namespace towpath {
namespace {

using namespace std::chrono_literals;

// Long enough for the calls that follow one another when a client starts.
constexpr duration idle_lifetime = 1s;

// A connect that runs out of time knows best why, so the calls give it this long to say so.
constexpr duration connect_slack = 50ms;

/// A client's connections, each an actor.
struct connection_table {
  struct entry {
    caf::actor actor;
    /// How many it has been sent.
    std::uint64_t calls = 0;
  };

  std::mutex mutex;
  std::map<std::string, entry> by_address;
};

/// Makes the calls to one address. It connects for the first, and ends when it is idle or fails.
class connection_actor final : public service_actor<any_messages> {
public:
  connection_actor(caf::actor_config& config, std::string address, const control_options& options,
                   std::shared_ptr<connection_table> table)
      : service_actor(config, "control connection"), address_(std::move(address)),
        table_(std::move(table)), credentials_(options.credentials), loaded_(options.loaded),
        keeps_(options.keep_connections) {
    if (options.local && address_ == control_client::local_address)
      peer_ = options.local->actor();
  }

  caf::behavior make_behavior() override {
    set_down_handler([this](const caf::down_msg&) { fail_all(closed()); });
    if (peer_)
      monitor(peer_);
    return {
        [this](outgoing_call& fresh) { start(std::move(fresh)); },
        [this](const connect_ended& event) {
          if (const auto begun = show_credentials(std::move(*event.outcome)); !begun)
            fail_all(begun.error());
        },
        [this](const securing_ended& event) { shake_hands(std::move(*event.outcome)); },
        [this](msg::wakeup) { advance(); },
        [this](caf::close_atom) { quit(); },
    };
  }

  void on_exit() override {
    *stopped_ = true;
    demonitor(peer_.address());
    end_calls(never, fail(errc::cancelled, "the client was closed"));
    peer_ = nullptr;
  }

private:
  static error closed() { return fail(errc::peer_lost, "it closed the connection"); }

  void start(outgoing_call fresh) {
    if (failure_)
      return fresh.then(about(trim(address_), *failure_));
    if (!peer_ && connect_deadline_ == never)
      connect(std::min(fresh.deadline, steady_clock::now() + default_timeout));
    wake_by(fresh.deadline);
    calls_.emplace(++received_, std::move(fresh));
    if (peer_)
      send_call(received_);
  }

  void connect(time_point deadline) {
    connect_deadline_ = deadline;
    run_step(connect_to_port(address_, waits()));
  }

  status show_credentials(result<unique_fd> socket) {
    TOWPATH_CHECK(socket);
    TOWPATH_TRY(files, credentials::locate(credentials_));
    TOWPATH_TRY(context, loaded_ ? *loaded_ : tls_context::load(files));
    run_step(secure(std::move(*socket), context, files.folder, waits()));
    return {};
  }

  /// No thread waits for the peer, so any number of silent ones delay no other.
  template <class T>
  void run_step(task<result<T>> step) {
    control::multiplexer::of(system()).loop().spawn(report_step(std::move(step), this));
  }

  waiter waits() {
    return {&control::multiplexer::of(system()).loop(),
            [stopped = stopped_] { return stopped->load(); }, connect_deadline_};
  }

  void shake_hands(result<secure_connection> connection) {
    if (!connection)
      return fail_all(connection.error());
    if (!socket_path_of(address_))
      reached_ = peer_address(connection->socket.get()).to_string();
    auto adopted = control::adopt_connection(std::move(*connection), caf::actor{this},
                                             keeps_ ? duration{} : control::longest_silence);
    request(adopted.broker, caf::infinite, caf::connect_atom_v, std::move(adopted.scribe),
            control::nominal_port)
        .then(
            [this](const caf::node_id&, const caf::strong_actor_ptr& published,
                   const std::set<std::string>& versions) {
              if (!published)
                return fail_all(fail(errc::protocol, "it is no Towpath node"));
              peer_ = caf::actor_cast<caf::actor>(published);
              monitor(peer_);
              speaks_v1_ = !versions.contains(control::version_name);
              for (auto next = calls_.begin(); next != calls_.end();)
                send_call(next++->first);
            },
            [this](const caf::error&) { fail_all(closed()); });
  }

  void send_call(std::uint64_t number) {
    const auto& asked = calls_.at(number).request;
    const auto on_error = [this, number](const caf::error&) { end_call(number, closed()); };
    const auto send_typed = [&]<class Request>(const Request& typed) {
      request(peer_, caf::infinite, typed)
          .then(
              [this, number](control::answer<typename Request::reply>& got) {
                end_call(number, got.failure.code == errc{}
                                     ? result<control::reply>{std::move(got.value)}
                                     : got.failure);
              },
              on_error);
    };
    if (!speaks_v1_)
      return std::visit(send_typed, asked);
    const auto text = control::v1::encode(asked);
    if (!text)
      return end_call(number, text.error());
    request(peer_, caf::infinite, *text)
        .then(
            [this, number, asked](const control::v1::answer& got) {
              end_call(number, control::v1::decode(asked, got));
            },
            on_error);
  }

  void end_call(std::uint64_t number, result<control::reply> outcome) {
    const auto ended = calls_.extract(number);
    if (ended.empty())
      return;
    if (!outcome && address_ != control_client::local_address)
      outcome = about(trim(address_), outcome.error());
    // A name may stand for many nodes, and a ticket is good only at the one that gave it.
    if (outcome && !reached_.empty())
      if (auto* ticket = std::get_if<channel_ticket>(&*outcome))
        point_at(reached_, *ticket);
    ended.mapped().then(std::move(outcome));
    idle_since_ = steady_clock::now();
    if (calls_.empty())
      wake_by(idle_since_ + idle_lifetime);
  }

  /// Ends those that are due by `now`, and returns the next deadline.
  time_point end_calls(time_point now, const error& reason) {
    auto next = never;
    for (auto each = calls_.begin(); each != calls_.end();) {
      const auto& [number, call] = *each++;
      if (const auto due = call.deadline + (peer_ ? duration{} : connect_slack); due <= now)
        end_call(number, reason);
      else
        next = std::min(next, due);
    }
    return next;
  }

  void advance() {
    const auto now = steady_clock::now();
    wake_by(end_calls(now, fail(errc::timeout, "it does not answer")));
    if (!calls_.empty() || (keeps_ && peer_))
      return;
    if (peer_ && now < idle_since_ + idle_lifetime)
      return wake_by(idle_since_ + idle_lifetime);
    // A call that is on its way will bring it back here.
    const std::lock_guard lock{table_->mutex};
    if (const auto own = find_in_table(); own && (*own)->second.calls == received_) {
      table_->by_address.erase(*own);
      quit();
    }
  }

  void fail_all(const error& reason) {
    failure_ = reason;
    if (const std::lock_guard lock{table_->mutex}; const auto own = find_in_table())
      table_->by_address.erase(*own);
    end_calls(never, reason);
    // The calls that are in the mailbox already get the same reason first.
    send(this, caf::close_atom_v);
  }

  std::optional<decltype(connection_table::by_address)::iterator> find_in_table() {
    const auto found = table_->by_address.find(address_);
    const bool is_own = found != table_->by_address.end() && found->second.actor.id() == id();
    return is_own ? std::optional{found} : std::nullopt;
  }

  std::string address_;
  /// The numeric address that answered. Empty unless it is over TCP.
  std::string reached_;
  std::shared_ptr<connection_table> table_;
  std::string credentials_;
  std::optional<tls_context> loaded_;
  bool keeps_;
  std::shared_ptr<std::atomic<bool>> stopped_ = std::make_shared<std::atomic<bool>>(false);
  time_point connect_deadline_ = never;
  caf::actor peer_;
  bool speaks_v1_ = false;
  std::optional<error> failure_;
  std::uint64_t received_ = 0;
  std::map<std::uint64_t, outgoing_call> calls_;
  time_point idle_since_;
};

class network_client final : public control_client {
public:
  explicit network_client(control_options options) : options_(std::move(options)) {}

  ~network_client() override {
    const std::lock_guard lock{table_->mutex};
    for (const auto& [address, connection] : std::exchange(table_->by_address, {}))
      caf::anon_send_exit(connection.actor, caf::exit_reason::user_shutdown);
  }

  void call(const std::string& address, control::request request, duration timeout,
            control::responder then) override {
    const std::lock_guard lock{table_->mutex};
    auto& [connection, calls] = table_->by_address[address];
    if (++calls == 1) {
      const leaves_no_hold scope;
      connection = system_->get().spawn<connection_actor>(address, options_, table_);
    }
    caf::anon_send(connection,
                   outgoing_call{std::move(request), deadline_after(steady_clock::now(), timeout),
                                 std::move(then)});
  }

private:
  std::shared_ptr<control_system> system_ = control_system::shared();
  control_options options_;
  std::shared_ptr<connection_table> table_ = std::make_shared<connection_table>();
};

} // namespace

std::shared_ptr<control_client> make_control_client(control_options options) {
  return std::make_shared<network_client>(std::move(options));
}

} // namespace towpath
