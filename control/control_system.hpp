#pragma once

#include <towpath/actors/thread_setup.hpp>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/logger.hpp>

namespace towpath {

/// CAF gives a thread that starts a system or an actor a hold on that system's logger, and the
/// system cannot end while another thread has one. This gives the hold up at the end of a scope.
struct leaves_no_hold {
  leaves_no_hold() { prepare_thread_for_actors(); }
  leaves_no_hold(const leaves_no_hold&) = delete;
  leaves_no_hold& operator=(const leaves_no_hold&) = delete;
  ~leaves_no_hold() { caf::logger::set_current_actor_system(nullptr); }
};

/// The one actor system that Towpath has in a process. It carries all control traffic, and runs the
/// actors of nodes and relays that were not spawned in a system of the user's.
class control_system {
public:
  /// Starts it, unless it is running. It ends with its last owner, once its actors have. A forked
  /// child gets one of its own. Throws an `error_exception` if it cannot start.
  static std::shared_ptr<control_system> shared();

  control_system(const control_system&) = delete;
  control_system& operator=(const control_system&) = delete;
  ~control_system();

  caf::actor_system& get() { return *system_; }

private:
  control_system();

  caf::actor_system_config config_;
  std::unique_ptr<caf::actor_system> system_;
};

} // namespace towpath
