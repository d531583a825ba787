#pragma once

#include <towpath/actors/event_delivery.hpp>
#include <towpath/core/executor.hpp>
#include <towpath/kv/tiers/carry_out.hpp>
#include <towpath/messages/signatures.hpp>

namespace towpath::kv {

/// A tier below memory. Its orders run side by side, and end in any order.
using storage_actor = caf::typed_actor<msg::call<storage_order, storage_report>>;

/// `work` should have a thread for each order that can be in flight. With inline `delivery`, the
/// thread that ends an order also runs the actors that start the next.
storage_actor spawn_storage_tier(caf::actor_system& system, std::shared_ptr<medium> store,
                                 std::shared_ptr<arena> memory, std::shared_ptr<executor> work,
                                 event_delivery delivery);

} // namespace towpath::kv

TOWPATH_LOCAL_MESSAGE(kv::storage_order)
TOWPATH_LOCAL_MESSAGE(kv::storage_report)
