#pragma once

#include <towpath/core/copy/copy_kernel.hpp>
#include <towpath/core/gpu/access.hpp>
#include <towpath/messages/control.hpp>
#include <towpath/relay/pager.hpp>
#include <towpath/relay/relay_options.hpp>
#include <towpath/transports/relay_completion.hpp>
#include <towpath/transports/relay_metadata.hpp>

#include <variant>

// What a relay's state is asked to do. The `submitter` has checked the arguments.
namespace towpath::detail::relay {

/// Never reused.
using operation_id = std::uint64_t;

/// The actor that started an operation, and its own name for it. The client API leaves both zero.
struct operation_origin {
  std::uint64_t actor = 0;
  std::uint64_t tag = 0;
};

struct operation_facts {
  operation_id id = 0;
  std::string request_id;
  operation_origin origin;
  duration timeout{};
  std::shared_ptr<relay_completion> completion;
  /// Whether the caller chose the timeout, so that no wait may extend it.
  bool firm = false;
  /// When the timeout began, if that was before the state got the order.
  std::optional<time_point> began;
};

struct put_order {
  operation_facts facts;
  std::uint64_t secret = 0;
  std::vector<tensor_view> tensors;
  /// Empty means any `receivers` receivers.
  std::vector<std::uint32_t> ranks;
  std::size_t receivers = 1;
  bool stage = false;
  copy_kernels kernels{};
  gpu::access gpu;
  /// What must be paged in before anybody reads the tensors.
  page_ranges absent;
  std::shared_ptr<void> keep_alive;
  /// Set while it is offered in its slot. It keeps the tensors exposed.
  std::optional<std::vector<std::shared_ptr<void>>> offer;
};

struct get_order {
  operation_facts facts;
  relay_metadata metadata;
  std::vector<tensor_view> destinations;
  bool borrow = false;
  copy_kernels kernels{};
  gpu::access gpu;
  /// Whether a page of the destinations is not in memory, so that the actor must not write to them.
  bool may_stall = false;
};

struct allocate_order {
  operation_facts facts;
  tensor_description tensor;
};

/// Moves an operation's deadline to `timeout` from now.
struct retime_order {
  operation_id id = 0;
  duration timeout{};
};

struct cancel_order {
  operation_id id = 0;
};

/// Somebody waits for a put's end, so it must not go unnoticed in its slot.
struct watch_order {
  operation_id id = 0;
};

/// Gives back what an allocation or a borrow lent, or says that a put's memory has been closed.
struct release_order {
  operation_id id = 0;
};

// Each of the next three ends some operations, and its `completion` ends once they all have.

struct cancel_actor_order {
  std::uint64_t actor = 0;
  /// None means all of the actor's operations.
  std::optional<std::uint64_t> tag;
  std::shared_ptr<relay_completion> completion;
};

struct cleanup_order {
  std::string request_id;
  std::shared_ptr<relay_completion> completion;
};

/// Refuses new operations, and aborts what is still in flight after `grace`.
struct close_order {
  duration grace{};
  std::shared_ptr<relay_completion> completion;
};

struct relay_report {
  relay_stats stats;
  /// To the sender that was asked about, if there is a connection to it.
  std::optional<relay_route> route;
};

/// Fills `into` and then ends `completion`, with an error if the pool's accounts do not add up.
struct report_order {
  relay_metadata about;
  std::shared_ptr<relay_report> into;
  std::shared_ptr<relay_completion> completion;
};

/// The end of something that the state has asked its host for.
struct continuation {
  std::function<void()> then;
};

struct order {
  std::variant<put_order, get_order, allocate_order, retime_order, cancel_order, watch_order,
               release_order, cancel_actor_order, cleanup_order, close_order, report_order,
               control::call, continuation>
      content;
};

} // namespace towpath::detail::relay
