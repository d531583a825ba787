#include <towpath/control/secure_connect.hpp>

#include <towpath/control/node_address.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/transports/net/tcp_socket.hpp>
#include <towpath/transports/net/waiter.hpp>
#include <towpath/transports/shm/unix_socket.hpp>

#include <sys/socket.h>

namespace towpath {
namespace {

result<unique_fd> open_socket(const std::string& address, const waiter& waits) {
  if (const auto path = socket_path_of(address))
    return shm::connect_to(*path + std::string{control_socket_suffix}, SOCK_STREAM);
  TOWPATH_TRY(node, parse_address(address));
  return tcp_connect(node, waits).run();
}

} // namespace

result<secure_connection> secure_connect(const std::string& address, const std::string& folder,
                                         const std::optional<tls_context>& loaded,
                                         time_point deadline,
                                         const std::function<bool()>& stopped) {
  const waiter waits{nullptr, stopped, deadline};
  TOWPATH_TRY(socket, open_socket(address, waits));
  TOWPATH_TRY(files, credentials::locate(folder));
  TOWPATH_TRY(context, loaded ? *loaded : tls_context::load(files));
  auto stream = tls_stream::establish(context, socket.get(), tls_stream::side::client, waits).run();
  if (stream)
    return secure_connection{std::move(socket), std::move(*stream)};
  const auto& [code, message] = stream.error();
  if (code == errc::timeout || code == errc::cancelled)
    return fail(errc::timeout, "it accepts connections but does not answer");
  return code == errc::unauthenticated ? fail(code, "{}; ours are in {}", message, files.folder)
                                       : stream.error();
}

} // namespace towpath
