#pragma once

#include <towpath/core/copy/copy_kernel.hpp>
#include <towpath/core/gpu/access.hpp>
#include <towpath/transports/relay_completion.hpp>
#include <towpath/transports/relay_metadata.hpp>

// What a relay's client asks of its actor. The client has checked the arguments.
namespace towpath::detail::relay {

/// Chosen by the client, and never reused.
using operation_id = std::uint64_t;

struct operation_facts {
  operation_id id = 0;
  std::string request_id;
  duration timeout{};
  std::shared_ptr<relay_completion> completion;
  /// Whether the caller chose the timeout, so that no wait may extend it.
  bool firm = false;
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
};

struct get_order {
  operation_facts facts;
  relay_metadata metadata;
  std::vector<tensor_view> destinations;
  bool borrow = false;
  copy_kernels kernels{};
  gpu::access gpu;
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

/// Gives back what an allocation or a borrow lent.
struct release_order {
  operation_id id = 0;
};

/// Ends the operations of one request, or with none those of all, after `grace`. `completion` ends
/// once they have.
struct drain_order {
  std::optional<std::string> request_id;
  duration grace{};
  std::shared_ptr<relay_completion> completion;
};

} // namespace towpath::detail::relay
