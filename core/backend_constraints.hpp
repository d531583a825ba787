#pragma once

#include <towpath/core/cpu.hpp>
#include <towpath/core/tensor_view.hpp>

#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace towpath {

/// A call as the registry sees it. Only the tensors' descriptions are read, never their data.
struct backend_call {
  /// What sort of backend is wanted, such as "transport", "tier" or "copy".
  std::string kind;
  std::string operation;
  std::map<std::string, tensor_view> tensors;
  /// Capabilities that the backend must have.
  std::vector<std::string> capabilities;
  /// Of the GPU that would run the call, as major * 10 + minor. Zero when there is none.
  int compute_capability = 0;
};

struct dimension_rule {
  /// Negative axes count from the last.
  int axis = 0;
  std::int64_t multiple_of = 1;
  std::int64_t least = 0;
  std::int64_t most = std::numeric_limits<std::int64_t>::max();
};

/// What one tensor of a call must be like. An empty field allows anything.
struct tensor_constraints {
  std::vector<dtype> dtypes;
  std::vector<device_kind> devices;
  std::optional<std::size_t> rank;
  std::vector<dimension_rule> dimensions;
};

/// What a backend needs in order to run one operation.
struct backend_constraints {
  /// By the tensor's name in the call. A tensor that the call does not pass is not checked.
  std::map<std::string, tensor_constraints> tensors;
  std::vector<cpu_feature> cpu_features;
  int least_compute_capability = 0;
  /// Runs last. Returns a reason to refuse the call, or nothing.
  std::function<std::optional<std::string>(const backend_call&)> rule;

  /// Why this machine cannot run it, if so. For a check that is too slow to make at registration.
  std::function<std::optional<std::string>()> probe;

  /// Takes the tensor called `name` only from these devices.
  static backend_constraints on_devices(std::vector<device_kind> devices,
                                        const std::string& name = "tensor") {
    return {.tensors = {{name, {.devices = std::move(devices)}}}};
  }

  /// The first constraint that `call` breaks, in words, or nothing.
  std::optional<std::string> objection(const backend_call& call) const;

  /// The same, for the constraints that depend on this machine alone.
  std::optional<std::string> machine_objection() const;
};

} // namespace towpath
