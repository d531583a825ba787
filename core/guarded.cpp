#include <towpath/core/guarded.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/memory_reserve.hpp>

#include <cxxabi.h>

namespace towpath {

error current_error() {
  try {
    throw;
  } catch (const abi::__forced_unwind&) {
    // This is how a thread is ended from outside, as Python does to its own at exit.
    throw;
  } catch (const error_exception& problem) {
    return {problem.code, problem.what()};
  } catch (const std::bad_alloc&) {
    // A request that is too large uses the whole reserve up on its way to failing.
    static_cast<void>(check_memory_reserve());
    return fail(errc::out_of_memory, "the process has no memory for the call's buffers");
  } catch (const std::exception& problem) {
    return fail(errc::io, "it threw an exception: {}", problem.what());
  } catch (...) {
    return fail(errc::io, "it threw an exception");
  }
}

} // namespace towpath
