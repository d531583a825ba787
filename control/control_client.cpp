#include <towpath/control/control_client.hpp>

#include <towpath/control/control_system.hpp>
#include <towpath/control/node_address.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/transports/net/tcp_socket.hpp>
#include <towpath/transports/shm/unix_socket.hpp>

namespace towpath {
namespace {

result<unique_fd> connect_to_node(const std::string& address, time_point deadline) {
  if (const auto path = socket_path_of(address))
    return shm::connect_to(*path + std::string{control_socket_suffix}, SOCK_STREAM);
  TOWPATH_TRY(node, parse_address(address));
  return tcp_connect(node, deadline);
}

result<std::string> call_over(unique_fd socket, const control_credentials& keys,
                              const std::string& verb, time_point opened_by, time_point deadline,
                              const std::string& request) {
  TOWPATH_TRY(files, credentials::locate(keys.folder));
  TOWPATH_TRY(context, keys.loaded ? *keys.loaded : tls_context::load(files));
  TOWPATH_TRY(stream, tls_stream::create(context, socket.get(), tls_stream::side::client));
  for (;;) {
    const auto step = stream.handshake();
    if (!step && step.error().code == errc::unauthenticated)
      return fail(errc::unauthenticated, "{}; ours are in {}", step.error().message, files.folder);
    TOWPATH_CHECK(step);
    if (*step == tls_stream::progress::done)
      break;
    if (!wait_ready(socket.get(), *step == tls_stream::progress::needs_write, opened_by))
      return fail(errc::timeout, "it accepts connections but does not answer");
  }
  control_system system{control_system::role::client};
  TOWPATH_TRY(gateway, system.connect({std::move(socket), std::move(stream)}, opened_by));
  return system.call(gateway, verb, deadline, request);
}

} // namespace

result<std::string> call_node(const std::string& address, const control_credentials& keys,
                              const std::string& verb, time_point deadline,
                              const std::string& request) {
  const auto opened_by = std::min(deadline, steady_clock::now() + default_timeout);
  TOWPATH_TRY(socket, connect_to_node(address, opened_by));
  auto body = call_over(std::move(socket), keys, verb, opened_by, deadline, request);
  return body ? body : about(trim(address), body.error());
}

} // namespace towpath
