#pragma once

#include <towpath/core/os/event_loop.hpp>
#include <towpath/core/os/thread.hpp>

#include <caf/actor_system_config.hpp>
#include <caf/io/datagram_servant.hpp>
#include <caf/io/doorman.hpp>
#include <caf/io/network/multiplexer.hpp>
#include <caf/io/scribe.hpp>

#include <map>

namespace towpath::control {

/// Runs CAF's brokers on an `event_loop`. CAF's own multiplexer ends the process when it cannot get
/// a thread, a descriptor or a watch. This one opens no connection; see `adopt_connection`.
class multiplexer final : public caf::io::network::multiplexer {
public:
  /// Takes the thread and the descriptors now, and gives `config` a middleman that uses them.
  /// Throws an `error_exception` if they cannot be had.
  static void load(caf::actor_system_config& config);

  static multiplexer& of(caf::actor_system& system);

  struct resources {
    explicit resources(poller events) : loop(std::move(events)) {}

    event_loop loop;
    reserved_thread thread{"towpath-control"};
  };

  multiplexer(caf::actor_system& system, std::shared_ptr<resources> taken)
      : caf::io::network::multiplexer(&system), taken_(std::move(taken)) {}

  /// Coroutines on it must not block.
  event_loop& loop() { return taken_->loop; }

  /// Calls `on_ready` whenever `socket` is ready, until `forget`. Both are for the loop's thread.
  status watch(int socket, poller::interest wanted, std::function<void()> on_ready);
  void forget(int socket);

  void exec_later(caf::resumable* job) override;

  /// Starts the thread.
  void run() override;

  /// The middleman calls this as it stops. It ends the thread, and runs what is left.
  bool try_run_once() override;

private:
  using socket_type = caf::io::network::native_socket;
  using servant_ptr = caf::io::datagram_servant_ptr;

  task<status> resume(caf::resumable* job);

  // CAF's own ways to connect and to listen have no authentication, and are left out.
  static constexpr auto left_out = caf::sec::cannot_open_port;
  void run_once() override {}
  supervisor_ptr make_supervisor() override { return nullptr; }
  caf::io::scribe_ptr new_scribe(socket_type) override { return nullptr; }
  caf::expected<caf::io::scribe_ptr> new_tcp_scribe(const std::string&, std::uint16_t) override {
    return left_out;
  }
  caf::io::doorman_ptr new_doorman(socket_type) override { return nullptr; }
  caf::expected<caf::io::doorman_ptr> new_tcp_doorman(std::uint16_t, const char*, bool) override {
    return left_out;
  }
  servant_ptr new_datagram_servant(socket_type) override { return nullptr; }
  servant_ptr new_datagram_servant_for_endpoint(socket_type,
                                                const caf::io::network::ip_endpoint&) override {
    return nullptr;
  }
  caf::expected<servant_ptr> new_remote_udp_endpoint(const std::string&, std::uint16_t) override {
    return left_out;
  }
  caf::expected<servant_ptr> new_local_udp_endpoint(std::uint16_t, const char*, bool) override {
    return left_out;
  }

  std::shared_ptr<resources> taken_;
  std::map<std::uint64_t, std::function<void()>> watched_;
  std::atomic<bool> has_ended_{false};
};

} // namespace towpath::control
