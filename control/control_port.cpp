#include <towpath/control/control_port.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/transports/net/acceptor.hpp>
#include <towpath/transports/net/tcp_socket.hpp>
#include <towpath/transports/shm/unix_socket.hpp>

namespace towpath {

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
    : listener_(std::move(listener)), address_(local_address(listener_.get())),
      context_(std::move(context)), loop_(std::make_unique<event_loop>(std::move(events))) {}

control_port::~control_port() {
  loop_->stop();
  thread_.finish();
  if (!path_.empty())
    ::unlink(path_.c_str());
  loop_->drain();
}

void control_port::serve(handler on_connection) {
  on_connection_ = std::move(on_connection);
  accept_connections(*loop_, std::move(listener_),
                     std::bind_front(&control_port::authenticate, this), path_);
  thread_.run([this] {
    while (!loop_->has_stopped())
      loop_->turn();
  });
}

task<status> control_port::authenticate(unique_fd socket, const waiter& waits) {
  TOWPATH_CO_TRY(stream, co_await tls_stream::establish(context_, socket.get(),
                                                        tls_stream::side::server, waits));
  loop_->events().forget(socket.get());
  secure_connection connection{std::move(socket), std::move(stream)};
  if (!loop_->has_stopped())
    on_connection_(std::move(connection));
  co_return status{};
}

} // namespace towpath
