#pragma once

#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/time.hpp>
#include <towpath/transports/net/address.hpp>

#include <functional>

// All of these sockets are non-blocking.
namespace towpath {

result<unique_fd> tcp_listen(const host_port& address);

/// `stopped` is asked every few milliseconds.
result<unique_fd> tcp_connect(const host_port& address, time_point deadline,
                              const std::function<bool()>& stopped = {});

/// The address of the first interface that leads off the machine, or else of loopback.
std::string outward_host();

host_port local_address(int socket);
host_port peer_address(int socket);

/// False if `deadline` passed first.
bool wait_ready(int socket, bool for_writing, time_point deadline);

} // namespace towpath
