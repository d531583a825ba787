#pragma once

#include <towpath/core/fail.hpp>

#include <new>

namespace towpath::kv {

/// Runs a call into a medium, which may be a user's, and returns an exception as an error.
template <class Call>
auto guarded(const Call& call) -> decltype(call()) {
  try {
    return call();
  } catch (const std::bad_alloc&) {
    return fail(errc::out_of_memory, "there is no memory for its buffers");
  } catch (const std::exception& problem) {
    return fail(errc::io, "it threw an exception: {}", problem.what());
  } catch (...) {
    return fail(errc::io, "it threw an exception");
  }
}

} // namespace towpath::kv
