#pragma once

#include <towpath/messages/signatures.hpp>
#include <towpath/relay/relay_options.hpp>
#include <towpath/transports/relay_completion.hpp>
#include <towpath/transports/relay_metadata.hpp>

namespace towpath {
namespace msg {

/// Publishes tensors. They must not change until a `relay_wait` has said that the put has ended.
struct relay_put {
  std::vector<tensor_view> tensors;
  put_options options;
  /// The sender's own name for this request, for `relay_cancel`.
  std::uint64_t tag = 0;
  /// Held until the operation has ended. An actor that may end first gives the tensors' owner here.
  /// It also serves as `options.keep_alive`.
  std::shared_ptr<void> keep_alive;
};

/// Comes at once, and fails only for a bad argument. The metadata is for the put's receivers.
struct relay_published {
  result<relay_metadata> metadata;
};

/// Is answered when a put has reached `step`, or has failed. A put's end can be asked for once.
struct relay_wait {
  /// The `put` of its metadata.
  std::uint64_t put = 0;
  relay_step step = relay_step::ended;
};

/// Fills tensors of the put's dtypes and shapes. One of a pair may be flat instead.
struct relay_get {
  relay_metadata metadata;
  std::vector<tensor_view> destinations;
  get_options options;
  std::uint64_t tag = 0;
  std::shared_ptr<void> keep_alive;
};

/// Asks for views of the sender's pool instead of a copy. The put ends when they are dropped.
struct relay_borrow {
  relay_metadata metadata;
  get_options options;
  std::uint64_t tag = 0;
};

/// Asks for a tensor in the pool, which receivers on this machine read fastest.
struct relay_allocate {
  dtype type = dtype::u8;
  std::vector<std::int64_t> shape;
  duration timeout = default_timeout;
  std::uint64_t tag = 0;
};

/// Aborts the sender's operations that have this tag, and is answered once they have ended.
struct relay_cancel {
  std::uint64_t tag = 0;
};

/// Aborts everybody's operations that have this request id, and is answered once they have ended.
struct relay_cleanup {
  std::string request_id;
};

struct relay_get_stats {};

struct relay_done {
  status outcome;
};

struct relay_lent {
  result<pooled_tensors> tensors;
};

struct relay_stats_reply {
  result<relay_stats> stats;
};

} // namespace msg

/// A relay; `spawn_relay` starts one. Once the end of an operation has been reported, nothing
/// touches its tensors. Operations have their own deadlines, so send requests with `caf::infinite`:
/// after a timeout of CAF's, the tensors could still be in use. An actor's operations are cancelled
/// when it ends.
///
/// An exit message aborts what is in flight, and the actor ends once its port, its other actors and
/// its threads have. They also stop when the last handle is gone and no operation is in flight.
using relay_actor = caf::typed_actor<
    msg::call<msg::relay_put, msg::relay_published>, msg::call<msg::relay_wait, msg::relay_done>,
    msg::call<msg::relay_get, msg::relay_done>, msg::call<msg::relay_borrow, msg::relay_lent>,
    msg::call<msg::relay_allocate, msg::relay_lent>, msg::call<msg::relay_cancel, msg::relay_done>,
    msg::call<msg::relay_cleanup, msg::relay_done>,
    msg::call<msg::relay_get_stats, msg::relay_stats_reply>>;

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(msg::relay_put)
TOWPATH_LOCAL_MESSAGE(msg::relay_published)
TOWPATH_LOCAL_MESSAGE(msg::relay_wait)
TOWPATH_LOCAL_MESSAGE(msg::relay_get)
TOWPATH_LOCAL_MESSAGE(msg::relay_borrow)
TOWPATH_LOCAL_MESSAGE(msg::relay_allocate)
TOWPATH_LOCAL_MESSAGE(msg::relay_cancel)
TOWPATH_LOCAL_MESSAGE(msg::relay_cleanup)
TOWPATH_LOCAL_MESSAGE(msg::relay_get_stats)
TOWPATH_LOCAL_MESSAGE(msg::relay_done)
TOWPATH_LOCAL_MESSAGE(msg::relay_lent)
TOWPATH_LOCAL_MESSAGE(msg::relay_stats_reply)
