#include <towpath/control/secure_connect.hpp>

#include <towpath/control/node_address.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/transports/net/tcp_socket.hpp>
#include <towpath/transports/shm/unix_socket.hpp>

#include <sys/socket.h>

namespace towpath {
namespace {

constexpr auto stop_check_interval = std::chrono::milliseconds{20};

result<unique_fd> open_socket(const std::string& address, time_point deadline,
                              const std::function<bool()>& stopped) {
  if (const auto path = socket_path_of(address))
    return shm::connect_to(*path + std::string{control_socket_suffix}, SOCK_STREAM);
  TOWPATH_TRY(node, parse_address(address));
  return tcp_connect(node, deadline, stopped);
}

} // namespace

result<secure_connection> secure_connect(const std::string& address, const std::string& folder,
                                         const std::optional<tls_context>& loaded,
                                         time_point deadline,
                                         const std::function<bool()>& stopped) {
  TOWPATH_TRY(socket, open_socket(address, deadline, stopped));
  TOWPATH_TRY(files, credentials::locate(folder));
  TOWPATH_TRY(context, loaded ? *loaded : tls_context::load(files));
  TOWPATH_TRY(stream, tls_stream::create(context, socket.get(), tls_stream::side::client));
  for (;;) {
    const auto step = stream.handshake();
    if (!step && step.error().code == errc::unauthenticated)
      return fail(errc::unauthenticated, "{}; ours are in {}", step.error().message, files.folder);
    TOWPATH_CHECK(step);
    if (*step == tls_stream::progress::done)
      return secure_connection{std::move(socket), std::move(stream)};
    const auto now = steady_clock::now();
    if (now >= deadline || stopped())
      return fail(errc::timeout, "it accepts connections but does not answer");
    wait_ready(socket.get(), *step == tls_stream::progress::needs_write,
               std::min(deadline, now + stop_check_interval));
  }
}

} // namespace towpath
