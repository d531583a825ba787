#pragma once

#include <towpath/core/os/unique_fd.hpp>

#include <string>

namespace towpath::test {

/// The way to carry bytes that the command line names: shm, staged, tcp, tls, ipv6, rdma, cuda or
/// nccl.
const std::string& variant();

/// A folder that lasts as long as this process.
const std::string& test_credentials();

/// A loopback port that refuses connections, and that nobody else can take.
struct closed_port {
  closed_port();

  unique_fd socket;
  std::string address;
};

} // namespace towpath::test
