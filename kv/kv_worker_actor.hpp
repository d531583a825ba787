#pragma once

#include <towpath/kv/kv_client_actor.hpp>
#include <towpath/kv/kv_pools.hpp>

namespace towpath {
namespace msg {

/// Copies blocks between the worker's pools and a node's tiers. The reply counts the leading blocks
/// that the destination now has.
struct kv_transfer_request {
  kv_transfer_order order;
  /// The sender's own name for this request, for `kv_cancel` and `kv_await_layer`.
  std::uint64_t tag = 0;
};

/// Is answered once the sender's transfer with this tag has copied `layer`, or has ended. Checksums
/// cover all layers, so only the transfer's own reply says which blocks were right.
struct kv_await_layer {
  std::uint64_t tag = 0;
  std::size_t layer = 0;
};

struct kv_layer_reached {};

/// Is answered once every rank of the worker's group has joined. Transfers need not wait for it.
struct kv_await_group {};

} // namespace msg

/// One rank of an engine: a KV client that also has the rank's registered tensors.
using kv_worker_actor =
    kv_client_actor::extend<msg::call<msg::kv_transfer_request, msg::kv_reply>,
                            msg::call<msg::kv_await_layer, msg::kv_layer_reached>,
                            msg::call<msg::kv_await_group, msg::kv_reply>>;

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(msg::kv_transfer_request)
TOWPATH_LOCAL_MESSAGE(msg::kv_await_layer)
TOWPATH_LOCAL_MESSAGE(msg::kv_layer_reached)
TOWPATH_LOCAL_MESSAGE(msg::kv_await_group)
