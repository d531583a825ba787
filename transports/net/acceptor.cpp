#include <towpath/transports/net/acceptor.hpp>

#include <towpath/core/log.hpp>
#include <towpath/core/os/memory_reserve.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/net/spare_descriptor.hpp>
#include <towpath/transports/net/tcp_socket.hpp>

#include <map>
#include <memory>

#include <sys/socket.h>

namespace towpath {
namespace {

using namespace std::chrono_literals;

constexpr auto handshake_timeout = 5s;
constexpr std::size_t max_unauthenticated = 128;

// If a connection cannot even be refused, the listener stays readable, and the loop would spin.
constexpr auto accept_pause = 100ms;

/// Its coroutines own it together.
class acceptor {
public:
  acceptor(event_loop& loop, connection_handshake handshake, std::string unix_address)
      : loop_(loop), handshake_(std::move(handshake)), unix_address_(std::move(unix_address)) {}

  static task<status> run(std::shared_ptr<acceptor> self, unique_fd listener) {
    auto& loop = self->loop_;
    for (time_point paused_until; !loop.has_stopped();) {
      const auto now = steady_clock::now();
      const auto next_deadline = self->shut_late(now);
      const bool paused = now < paused_until;
      const auto until = paused ? std::min(paused_until, next_deadline) : next_deadline;
      const int watched = paused ? -1 : listener.get();
      const auto reason = co_await loop.ready(watched, poller::interest::read, until);
      if (reason == event_loop::wake_reason::failure ||
          (reason == event_loop::wake_reason::ready && !accept_one(self, listener.get())))
        paused_until = steady_clock::now() + accept_pause;
    }
    co_return status{};
  }

private:
  struct unauthenticated {
    int socket;
    time_point deadline;
  };

  /// False if the system has no room for another connection.
  static bool accept_one(const std::shared_ptr<acceptor>& self, int listener) {
    spare_descriptor::restock();
    unique_fd socket{::accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)};
    if (!socket)
      return errno == EAGAIN || errno == EINTR || errno == ECONNABORTED ||
             spare_descriptor::refuse_next(listener, errno);
    if (const auto room = check_memory_reserve(); !room) {
      note_warning("shortage", "memory", "refused a connection: " + room.error().message);
      return true;
    }
    if (self->pending_.size() == max_unauthenticated)
      self->shut_oldest();
    const auto number = ++self->last_number_;
    self->pending_[number] = {socket.get(), steady_clock::now() + handshake_timeout};
    self->loop_.spawn(authenticate(self, number, std::move(socket)));
    return true;
  }

  static task<status> authenticate(std::shared_ptr<acceptor> self, std::uint64_t number,
                                   unique_fd socket) {
    const waiter waits{&self->loop_};
    auto peer = self->unix_address_;
    if (peer.empty())
      peer = peer_address(socket.get()).to_string();
    const auto outcome = co_await self->handshake_(std::move(socket), waits);
    self->pending_.erase(number);
    if (!outcome)
      self->report(peer, outcome.error());
    co_return outcome;
  }

  /// Returns the next deadline. All have the same time, so the oldest is due first.
  time_point shut_late(time_point now) {
    while (!pending_.empty() && pending_.begin()->second.deadline <= now)
      shut_oldest();
    return pending_.empty() ? never : pending_.begin()->second.deadline;
  }

  /// Its handshake then fails, and closes the socket.
  void shut_oldest() {
    ::shutdown(pending_.begin()->second.socket, SHUT_RDWR);
    pending_.erase(pending_.begin());
  }

  /// Wrong credentials are worth a warning, but nobody must be able to flood the log.
  void report(const std::string& peer, const error& reason) {
    const auto now = steady_clock::now();
    const bool loud = reason.code == errc::unauthenticated && now >= warn_again_;
    if (loud)
      warn_again_ = now + 1s;
    log(loud ? log_level::warning : log_level::debug, "refused a connection from {}: {}", peer,
        reason.message);
  }

  event_loop& loop_;
  connection_handshake handshake_;
  std::string unix_address_;
  spare_descriptor spare_;
  std::map<std::uint64_t, unauthenticated> pending_;
  std::uint64_t last_number_ = 0;
  time_point warn_again_;
};

} // namespace

void accept_connections(event_loop& loop, unique_fd listener, connection_handshake handshake,
                        std::string unix_address) {
  loop.spawn(
      acceptor::run(std::make_shared<acceptor>(loop, std::move(handshake), std::move(unix_address)),
                    std::move(listener)));
}

} // namespace towpath
