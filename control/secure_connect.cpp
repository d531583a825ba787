#include <towpath/control/secure_connect.hpp>

#include <towpath/control/node_address.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/transports/net/tcp_socket.hpp>
#include <towpath/transports/shm/unix_socket.hpp>

#include <sys/socket.h>

namespace towpath {

task<result<unique_fd>> connect_to_port(std::string address, waiter waits) {
  if (const auto path = socket_path_of(address))
    co_return shm::connect_to(*path + std::string{control_socket_suffix}, SOCK_STREAM);
  TOWPATH_CO_TRY(node, parse_address(address));
  co_return co_await tcp_connect(node, waits);
}

task<result<secure_connection>> secure(unique_fd socket, tls_context context, std::string folder,
                                       waiter waits) {
  auto stream =
      co_await tls_stream::establish(context, socket.get(), tls_stream::side::client, waits);
  waits.loop->events().forget(socket.get());
  if (stream)
    co_return secure_connection{std::move(socket), std::move(*stream)};
  const auto& [code, message] = stream.error();
  if (code == errc::timeout || code == errc::cancelled)
    co_return fail(errc::timeout, "it accepts connections but does not answer");
  if (code == errc::peer_lost)
    co_return fail(code, "{} at once; if it is out of descriptors or memory, its log says so",
                   message);
  if (code == errc::unauthenticated)
    co_return fail(code, "{}; ours are in {}", message, folder);
  co_return stream.error();
}

} // namespace towpath
