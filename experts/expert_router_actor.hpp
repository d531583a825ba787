#pragma once

#include <towpath/core/request_id.hpp>
#include <towpath/core/tensor_view.hpp>
#include <towpath/core/time.hpp>
#include <towpath/experts/expert_hosts.hpp>
#include <towpath/messages/signatures.hpp>

#include <memory>

namespace towpath {
namespace msg {

/// Sets each row of `out` to the weighted sum of its token's experts. The tensors are on the CPU.
struct expert_request {
  std::uint32_t layer = 0;
  /// [tokens, hidden]
  tensor_view x;
  /// [tokens, top k]
  tensor_view expert_ids;
  tensor_view weights;
  /// [tokens, hidden]. It may be `x` itself.
  tensor_view out;
  /// It includes the wait for the hosts of a router that has just been spawned.
  duration timeout = default_timeout;
  /// The sender's own name for this request, for `expert_cancel`.
  std::uint64_t tag = 0;
  /// Held for as long as the tensors are in use. A sender that may end before the reply puts what
  /// owns them here.
  std::shared_ptr<const void> keep_alive = {};
  /// What the hosts log the call under.
  std::string request_id = scoped_request_id::current();
  /// W3C trace context, for gRPC workers. The first is also the id of a request that has none.
  std::string traceparent = {};
  std::string tracestate = {};
};

/// Once this arrives, nothing touches the request's tensors.
struct expert_reply {
  status outcome;
};

/// Ends the sender's requests that have this tag. They also end when the sender does.
struct expert_cancel {
  std::uint64_t tag = 0;
};

/// It is answered once each host has been reached or has failed, or after the connect timeout.
struct describe_experts {};

struct experts_described {
  /// Fails while no host can be used.
  result<experts_model> model;
  std::vector<expert_host_status> hosts;
  experts_counters counters;
};

} // namespace msg

/// Runs one model's experts on their hosts. Calls have their own deadlines, so send them with
/// `caf::infinite`: after a timeout of CAF's, the tensors could still be in use.
using expert_router_actor =
    caf::typed_actor<msg::call<msg::expert_request, msg::expert_reply>,
                     msg::event<msg::expert_cancel>,
                     msg::call<msg::describe_experts, msg::experts_described>>;

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(msg::expert_request)
TOWPATH_LOCAL_MESSAGE(msg::expert_reply)
TOWPATH_LOCAL_MESSAGE(msg::expert_cancel)
TOWPATH_LOCAL_MESSAGE(msg::describe_experts)
TOWPATH_LOCAL_MESSAGE(msg::experts_described)
