#pragma once

#include <towpath/core/result.hpp>
#include <towpath/messages/credit.hpp>
#include <towpath/messages/signatures.hpp>

namespace towpath {
namespace msg {

/// Asks for a credit, which the sending actor then holds. Requests are served in order of arrival.
struct acquire_credit {
  /// In bytes. A pool of ids ignores it.
  std::uint64_t size = 1;
  duration timeout = default_timeout;
  when_hung if_hung = when_hung::quarantine;
  /// The sender's own name for this request, for `cancel_acquire`.
  std::uint64_t tag = 0;
};

struct acquired {
  result<credit> outcome;
};

struct release_credit {
  lease_id lease{};
};

/// Fails with `stale_handle` for a credit that was released before, or revoked.
struct released {
  status outcome;
};

/// Ends the sender's waiting requests that have this tag. A credit already granted stays granted.
struct cancel_acquire {
  std::uint64_t tag = 0;
};

/// Says that the sender is not hung. Any other message to the pool says so too.
struct renew_credits {};

struct get_credit_stats {};

} // namespace msg

using credit_pool_actor =
    caf::typed_actor<msg::call<msg::acquire_credit, msg::acquired>,
                     msg::call<msg::release_credit, msg::released>, msg::event<msg::cancel_acquire>,
                     msg::event<msg::renew_credits>,
                     msg::call<msg::get_credit_stats, credit_pool_stats>, msg::event<msg::wakeup>>;

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(msg::acquire_credit)
TOWPATH_LOCAL_MESSAGE(msg::acquired)
TOWPATH_LOCAL_MESSAGE(msg::release_credit)
TOWPATH_LOCAL_MESSAGE(msg::released)
TOWPATH_LOCAL_MESSAGE(msg::cancel_acquire)
TOWPATH_LOCAL_MESSAGE(msg::renew_credits)
TOWPATH_LOCAL_MESSAGE(msg::get_credit_stats)
TOWPATH_LOCAL_MESSAGE(credit_pool_stats)
