#pragma once

#include <towpath/relay/environment.hpp>
#include <towpath/relay/submitter.hpp>

namespace towpath::detail::relay {

/// A relay for the client API, whose actors run in the process's `control_system`. Thread-safe.
class relay_stage {
public:
  static std::shared_ptr<relay_stage> start(environment world);

  virtual ~relay_stage() = default;

  /// It still works after `stop`, and then ends every operation with an error.
  virtual submitter& calls() = 0;

  /// See `transport::poll_briefly`.
  virtual void poll_briefly(const std::function<bool()>& done) = 0;

  /// Aborts what is in flight, and waits until the actors, the port and the threads have ended.
  virtual void stop() = 0;
};

} // namespace towpath::detail::relay
