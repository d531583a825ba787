#include <towpath/cli/service_manager.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/text.hpp>

#include <cstdlib>

#include <sys/socket.h>
#include <sys/un.h>

namespace towpath::cli {

// The protocol is one datagram, which systemd documents so that programs need not link its library.
void notify_service_manager(std::string_view state) {
  const char* given = std::getenv("NOTIFY_SOCKET"); // NOLINT(concurrency-mt-unsafe): none is set
  const std::string_view path = given != nullptr ? given : "";
  if (path.empty())
    return;
  sockaddr_un address{.sun_family = AF_UNIX};
  const auto length = path.copy(address.sun_path, sizeof address.sun_path);
  if (path.starts_with('@'))
    address.sun_path[0] = '\0';
  const unique_fd socket{::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
  if (!socket || ::sendto(socket.get(), state.data(), state.size(), MSG_DONTWAIT,
                          reinterpret_cast<const sockaddr*>(&address),
                          static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + length)) < 0)
    log(log_level::warning, "{}",
        fail_errno(errc::io, "cannot send {} to the NOTIFY_SOCKET {}", state, quote(path)).message);
}

} // namespace towpath::cli
