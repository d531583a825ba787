#pragma once

#include <towpath/messages/credit_pool_actor.hpp>
#include <towpath/messages/gateway_actor.hpp>

namespace towpath {
namespace msg {

struct share_credit_pool {
  std::string name;
  credit_pool_actor pool;
};

} // namespace msg

/// Lets other processes use the credit pools that a node shares. Each remote holder gets an actor
/// here that holds its credits, and that ends when the holder or its connection does.
using credit_service_actor =
    caf::typed_actor<msg::event<msg::share_credit_pool>, msg::event<control::call>,
                     msg::event<control::caller_lost>>;

credit_service_actor spawn_credit_service(caf::actor_system& system);

/// Null for a request that is not about credits.
const control::credit_holder* holder_in(const control::request& asked);

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(msg::share_credit_pool)
