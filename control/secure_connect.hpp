#pragma once

#include <towpath/transports/net/tls.hpp>
#include <towpath/transports/net/waiter.hpp>

// The two steps to a control port. Between them the caller reads its credentials, which can block.
namespace towpath {

task<result<unique_fd>> connect_to_port(std::string address, waiter waits);

/// Has both sides show their credentials. `folder` is where ours are, for the error.
task<result<secure_connection>> secure(unique_fd socket, tls_context context, std::string folder,
                                       waiter waits);

} // namespace towpath
