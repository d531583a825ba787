#pragma once

#include <towpath/core/result.hpp>

#include <string>

namespace towpath::detail::experts {

/// The two fields of W3C Trace Context. Towpath records no spans, so it passes them on unchanged.
struct trace_context {
  std::string parent;
  std::string state;

  /// Whether both may be sent. Having neither is fine.
  status check() const;

  /// What is valid of a peer's fields. The standard has the rest ignored.
  static trace_context received(std::string parent, std::string state);

  /// That of this thread's `scoped_trace`, or else its request id if that is a traceparent.
  static trace_context current();
};

/// While it lives, the gRPC calls that this thread starts carry `trace`, which must outlive it.
class scoped_trace {
public:
  explicit scoped_trace(const trace_context& trace);
  scoped_trace(const scoped_trace&) = delete;
  scoped_trace& operator=(const scoped_trace&) = delete;
  ~scoped_trace();

private:
  const trace_context* previous_;
};

} // namespace towpath::detail::experts
