#pragma once

#include <towpath/core/dtype.hpp>

#include <string>
#include <string_view>

// A numerics id is KERNEL/VERSION/FORMAT for a host, and any text for a foreign worker.
namespace towpath::detail::experts {

/// The activations for which two numerics give the same bits.
enum class agreement { none, all_but_bf16, all };

agreement compare_numerics(std::string_view left, std::string_view right);

inline bool covers(agreement found, dtype activations) {
  return found == agreement::all ||
         (found == agreement::all_but_bf16 && activations != dtype::bf16);
}

/// Says how they differ, which they must.
std::string describe_difference(std::string_view own, std::string_view other);

} // namespace towpath::detail::experts
