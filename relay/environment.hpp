#pragma once

#include <towpath/actors/event_delivery.hpp>
#include <towpath/control/control_client.hpp>
#include <towpath/core/executor.hpp>
#include <towpath/relay/relay_options.hpp>
#include <towpath/relay/slot_table.hpp>
#include <towpath/transports/arena.hpp>
#include <towpath/transports/transport.hpp>

namespace towpath::detail::relay {

/// A copy from shared memory of up to this size ends sooner than an executor would wake and answer.
inline constexpr std::uint64_t brief_pull_bytes = 2 * mib;

struct path_choice {
  std::string name;
  /// If it is not, a transport that cannot start is left out with its reason.
  bool required = true;
  /// If it is empty, the registry has the transport.
  transport_factory make;
};

struct named_transport {
  std::string name;
  std::shared_ptr<transport> carrier;
};

/// All that a relay takes from the world, besides the clock of its actor system. The simulator
/// makes its own.
struct environment {
  /// What receivers are told, and which must lead their control clients to the relay's handler.
  std::string address;
  /// Serves the handler at `address`, until what it returns is dropped. May be empty.
  std::function<std::shared_ptr<void>(control::handler)> serve;
  std::shared_ptr<control_client> control;
  /// The pool, then the slots, and then room for a `staged_tail`. Its id is the relay's
  /// incarnation.
  std::shared_ptr<arena> memory;
  std::size_t slot_count = 0;
  std::uint64_t tail_bytes = 0;
  /// Up to this size, a get by a slot runs on its caller's thread.
  std::uint64_t max_direct_get_bytes = 0;
  /// The best first. They export `memory`, and have not been started.
  std::vector<named_transport> paths;
  /// Why each other transport that was wanted is missing.
  std::vector<std::string> paths_left_out;
  std::function<std::shared_ptr<executor>(unsigned threads)> make_executor;
  /// Draws the secret of the put with this number, on any thread.
  std::function<std::uint64_t(std::uint64_t)> new_secret;
  event_delivery delivery = event_delivery::scheduled;
  /// The relay's own GPU. May be null.
  std::shared_ptr<gpu::port> gpu;
  std::uint32_t rank = 0;
  std::uint32_t world_size = 0;
  /// Whether to ask the kernel which pages of a tensor are in memory, which no seed decides.
  bool checks_pages = false;

  std::uint64_t bytes_after_pool() const { return slot_count * slot_bytes + tail_bytes; }
  std::uint64_t pool_size() const { return memory->bytes().size() - bytes_after_pool(); }
};

result<std::uint64_t> pool_bytes(const relay_options& options);

/// Takes the pool's memory, the control port and the transports of a real process.
result<environment> open_environment(const relay_options& options,
                                     const std::vector<path_choice>& choices);

} // namespace towpath::detail::relay
