#pragma once

#include <towpath/messages/location.hpp>
#include <towpath/messages/signatures.hpp>
#include <towpath/messages/tier_order.hpp>

namespace towpath {

/// The tier that clients read and write. It carries out orders in their order of arrival.
using tier_actor = caf::typed_actor<msg::call<tier_order, location_list>>;

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(tier_order)
TOWPATH_LOCAL_MESSAGE(location_list)
