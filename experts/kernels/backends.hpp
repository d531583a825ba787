#pragma once

#include <towpath/core/backend_registry.hpp>
#include <towpath/experts/kernels/kernel.hpp>

namespace towpath::detail::experts {

struct chosen_kernel {
  std::string name;
  expert_kernel functions{};
};

/// The kernel that the registry selects for such weights, or for any. `name` may be empty.
result<chosen_kernel> select_kernel(std::optional<weight_format> format,
                                    const std::string& name = {});

/// The built-in backends of the kind "experts".
std::vector<backend> kernel_backends();

} // namespace towpath::detail::experts
