#pragma once

#include <towpath/kv/kv_call.hpp>
#include <towpath/messages/signatures.hpp>

namespace towpath {
namespace msg {

struct kv_request {
  kv_call call;
  /// The sender's own name for this request, for `kv_cancel`.
  std::uint64_t tag = 0;
};

/// Once this arrives, nothing touches the call's tensors.
struct kv_reply {
  result<kv_outcome> outcome;
};

/// Ends the sender's requests that have this tag.
struct kv_cancel {
  std::uint64_t tag = 0;
};

/// Gives back a lease from `pin` or `allocate`. It also comes back when the actor that asked ends.
struct kv_release {
  lease_id lease{};
};

} // namespace msg

/// A KV client for one model and rank; `kv_pools` makes its calls for registered tensors.
/// Calls have their own deadlines, so send them with
/// `caf::infinite`: after a timeout of CAF's, the tensors could still be in use.
using kv_client_actor = caf::typed_actor<msg::call<msg::kv_request, msg::kv_reply>,
                                         msg::event<msg::kv_cancel>, msg::event<msg::kv_release>>;

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(msg::kv_request)
TOWPATH_LOCAL_MESSAGE(msg::kv_reply)
TOWPATH_LOCAL_MESSAGE(msg::kv_cancel)
TOWPATH_LOCAL_MESSAGE(msg::kv_release)
