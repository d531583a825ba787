#pragma once

// The spellings that differ between CAF versions.

#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/replies_to.hpp>
#include <caf/typed_actor.hpp>

namespace towpath::msg {

/// A handler that answers `Request` with `Reply`.
template <class Request, class Reply>
using call = typename caf::replies_to<Request>::template with<Reply>;

/// A handler that does not answer.
template <class Event>
using event = caf::reacts_to<Event>;

/// An actor's own timer.
struct wakeup {};

} // namespace towpath::msg

/// Marks a message that stays inside one process, and so needs no serializer.
#define TOWPATH_LOCAL_MESSAGE(type) CAF_ALLOW_UNSAFE_MESSAGE_TYPE(towpath::type)

TOWPATH_LOCAL_MESSAGE(msg::wakeup)
