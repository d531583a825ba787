#pragma once

#include <towpath/control/control_system.hpp>
#include <towpath/relay/driver.hpp>

#include <shared_mutex>

namespace towpath::detail::relay {

/// A relay for the client API, whose actors run in the process's `control_system`. Thread-safe.
class relay_stage {
public:
  explicit relay_stage(environment world);
  ~relay_stage() { stop(); }

  /// It still works after `stop`, and then ends every operation with an error.
  submitter& calls() { return *calls_; }

  /// As `transport::poll_briefly`, and also ends the operation if it is a put whose slot says so.
  void poll_briefly(operation_id id, const std::function<bool()>& done);

  /// Aborts what is in flight, and waits until the actors, the port and the threads have ended.
  void stop();

private:
  /// Keeps callers from polling a transport or a slot while the relay is being stopped.
  std::shared_mutex mutex_;
  std::shared_ptr<control_system> system_ = control_system::shared();
  std::vector<named_transport> paths_;
  std::shared_ptr<arena> memory_;
  std::shared_ptr<submitter> calls_;
  caf::actor supervisor_;
};

} // namespace towpath::detail::relay
