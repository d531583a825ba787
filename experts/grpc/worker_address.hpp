#pragma once

#include <towpath/core/dtype.hpp>
#include <towpath/experts/expert_settings.hpp>
#include <towpath/experts/grpc/execute.hpp>
#include <towpath/transports/net/address.hpp>

namespace towpath::detail::experts {

/// What its user says of a gRPC worker, as grpc://HOST:PORT?KEY=VALUE&... docs/expert-kit.md
/// lists the keys.
struct worker_address {
  static result<worker_address> parse(std::string_view text);

  host_port place;
  /// Its name for the model. Empty means the hosts'.
  std::string model;
  expert_selection selection;
  /// The only type of activations that it takes. With none it takes what a Towpath host does.
  std::optional<dtype> only_type = dtype::bf16;
  /// It is a Towpath host's only if the user says so, and activations reach it unrounded.
  std::string numerics;
  /// Set if it speaks the second protocol.
  std::optional<kit::execute_settings> execute;
};

} // namespace towpath::detail::experts
