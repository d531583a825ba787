#pragma once

#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/time.hpp>
#include <towpath/transports/net/address.hpp>

#include <vector>

// All of these sockets are non-blocking.
namespace towpath {

template <class T>
class task;
struct waiter;

result<unique_fd> tcp_listen(const host_port& address);

/// Takes the first of a name's addresses that answers.
task<result<unique_fd>> tcp_connect(const host_port& address, const waiter& waits);

/// The same on the calling thread.
result<unique_fd> tcp_connect(const host_port& address, time_point deadline);

/// All that a name stands for. It blocks, so `waits` must have no loop.
result<std::vector<host_port>> addresses_of(const host_port& name, const waiter& waits);

host_port local_address(int socket);
host_port peer_address(int socket);

/// False if `deadline` passed first.
bool wait_ready(int socket, bool for_writing, time_point deadline);

} // namespace towpath
