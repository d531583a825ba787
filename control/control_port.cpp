#include <towpath/control/control_port.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/transports/net/tcp_socket.hpp>
#include <towpath/transports/shm/unix_socket.hpp>

#include <sys/socket.h>

namespace towpath {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t listener_key = 0;
constexpr auto handshake_timeout = 5s;
constexpr std::size_t max_strangers = 128;

// Out of descriptors, the listener stays readable; without a pause the loop would spin.
constexpr auto accept_pause = 100ms;

} // namespace

result<std::unique_ptr<control_port>> control_port::open(const host_port& address,
                                                         tls_context context) {
  TOWPATH_TRY(listener, tcp_listen(address));
  TOWPATH_TRY(events, poller::create());
  return std::make_unique<control_port>(std::move(listener), std::move(events), std::move(context));
}

result<std::unique_ptr<control_port>> control_port::open(const std::string& path, unsigned mode,
                                                         tls_context context) {
  TOWPATH_TRY(events, poller::create());
  TOWPATH_TRY(listener, shm::listen_at(path, mode, SOCK_STREAM));
  auto made =
      std::make_unique<control_port>(std::move(listener), std::move(events), std::move(context));
  made->path_ = path;
  return made;
}

control_port::control_port(unique_fd listener, poller events, tls_context context)
    : listener_(std::move(listener)), poller_(std::move(events)), context_(std::move(context)) {}

control_port::~control_port() {
  stopping_ = true;
  poller_.interrupt();
  finish_thread(thread_);
  if (!path_.empty())
    ::unlink(path_.c_str());
}

void control_port::serve(handler on_connection) {
  on_connection_ = std::move(on_connection);
  thread_ = start_thread("towpath-port", [this] { run(); });
}

host_port control_port::address() const {
  return local_address(listener_.get());
}

void control_port::run() {
  while (!stopping_) {
    const auto now = steady_clock::now();
    if (now >= listen_again_)
      listen_again_ = poller_.watch(listener_.get(), listener_key) ? never : now + accept_pause;
    while (!strangers_.empty() && strangers_.begin()->second.deadline <= now)
      dismiss(strangers_.begin()->first);
    const auto next = strangers_.empty() ? never : strangers_.begin()->second.deadline;
    for (const auto key : poller_.wait(std::min(next, listen_again_)))
      if (key == listener_key)
        accept();
      else if (strangers_.contains(key))
        continue_handshake(key);
  }
}

void control_port::accept() {
  unique_fd socket{::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)};
  if (!socket) {
    if (errno != EAGAIN && errno != ECONNABORTED) {
      poller_.forget(listener_.get());
      listen_again_ = steady_clock::now() + accept_pause;
    }
    return;
  }
  auto stream = tls_stream::create(context_, socket.get(), tls_stream::side::server);
  if (!stream)
    return;
  if (strangers_.size() == max_strangers)
    dismiss(strangers_.begin()->first);
  auto from = peer_address(socket.get());
  strangers_.emplace(++last_key_, stranger{{std::move(socket), std::move(*stream)},
                                           std::move(from),
                                           steady_clock::now() + handshake_timeout});
  continue_handshake(last_key_);
}

void control_port::continue_handshake(std::uint64_t key) {
  auto& guest = strangers_.at(key);
  const int socket = guest.connection.socket.get();
  const auto step = guest.connection.stream.handshake();
  if (!step) {
    report(guest, step.error());
  } else if (*step == tls_stream::progress::done) {
    poller_.forget(socket);
    on_connection_(std::move(guest.connection));
  } else if (poller_.watch(socket, key, *step == tls_stream::progress::needs_write)) {
    return;
  }
  dismiss(key);
}

void control_port::dismiss(std::uint64_t key) {
  poller_.forget(strangers_.at(key).connection.socket.get());
  strangers_.erase(key);
}

/// Wrong credentials are worth a warning, but strangers must not be able to flood the log.
void control_port::report(const stranger& refused, const error& reason) {
  const auto now = steady_clock::now();
  const bool loud = reason.code == errc::unauthenticated && now >= report_again_;
  if (loud)
    report_again_ = now + 1s;
  log(loud ? log_level::warning : log_level::debug, "refused a connection from {}: {}",
      path_.empty() ? refused.from.to_string() : path_, reason.message);
}

} // namespace towpath
