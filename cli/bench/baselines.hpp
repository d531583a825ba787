#pragma once

#include <towpath/core/result.hpp>

#include <span>

// What this machine does with no Towpath in the way. Each returns seconds.
namespace towpath::cli {

/// One `memcpy` a thread, each of a contiguous share, on as many threads as Towpath's copies use.
result<double> time_memcpy(std::byte* to, std::span<const std::byte> from);

/// A round trip of `bytes` each way over loopback TCP, between two blocking threads.
result<double> time_tcp_round_trip(std::size_t bytes);

/// One stream over loopback TCP, between two blocking threads.
result<double> time_tcp_stream(std::byte* to, std::span<const std::byte> from);

} // namespace towpath::cli
