#pragma once

#include <towpath/core/result.hpp>

#include <stdexcept>

namespace towpath {

/// An error on its way out of code that cannot return one, such as a constructor. It travels only
/// as far as the nearest `guarded`.
struct error_exception : std::runtime_error {
  explicit error_exception(const error& cause) : runtime_error(cause.message), code(cause.code) {}

  errc code;
};

/// The exception that is being handled, as an error.
error current_error();

/// Runs `call`, which returns a `status` or a `result`, and returns an exception as an error.
template <class Call>
auto guarded(const Call& call) -> decltype(call()) {
  try {
    return call();
  } catch (...) {
    return current_error();
  }
}

} // namespace towpath
