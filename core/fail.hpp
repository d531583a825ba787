#pragma once

#include <towpath/core/result.hpp>

#include <fmt/core.h>

#include <cerrno>

namespace towpath {

template <class... Args>
error fail(errc code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

std::string describe_errno(int number);

/// An error that ends in the system's words for the current `errno`.
template <class... Args>
error fail_errno(errc code, fmt::format_string<Args...> format, Args&&... args) {
  const int number = errno;
  return {code, fmt::format(format, std::forward<Args>(args)...) + ": " + describe_errno(number)};
}

/// `cause`, with `subject` and a colon in front of its message.
inline error about(std::string_view subject, const error& cause) {
  return fail(cause.code, "{}: {}", subject, cause.message);
}

} // namespace towpath

/// Returns the error of a failed `status` or `result` to the caller.
#define TOWPATH_CHECK(...)                                                                         \
  do {                                                                                             \
    if (auto&& checked_outcome = (__VA_ARGS__); !checked_outcome)                                  \
      return checked_outcome.error();                                                              \
  } while (false)

/// Declares `name` as the value of a `result`, or returns its error to the caller.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define TOWPATH_TRY(name, ...)                                                                     \
  auto name##_result = (__VA_ARGS__);                                                              \
  if (!name##_result)                                                                              \
    return name##_result.error();                                                                  \
  auto& name = *name##_result
// NOLINTEND(bugprone-macro-parentheses)
