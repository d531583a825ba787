#pragma once

#include <towpath/messages/control.hpp>
#include <towpath/messages/signatures.hpp>

namespace towpath {

/// Answers a node's control requests, whichever port or member they came by.
using gateway_actor = caf::typed_actor<msg::event<control::call>>;

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(control::call)
TOWPATH_LOCAL_MESSAGE(control::caller_lost)
