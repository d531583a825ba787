#pragma once

#include <towpath/python/bindings/common.hpp>

#include <towpath/core/request_id.hpp>

// Users' arguments as C++ values. Only the plainest good values are read here. Every other goes to
// its converter in `towpath._arguments`, which alone refuses, and names the argument as `name`.
namespace towpath::python {

/// Declares a parameter that takes any object, None too.
inline constexpr auto any = nb::arg().none();

/// Empty unless it is an `int` from 0 to 2**31 - 1.
std::optional<std::uint32_t> plain_whole(nb::handle given);

/// Empty unless it is a `str` that UTF-8 can hold, or None, which has no characters.
std::optional<std::string> plain_text(nb::handle given);

/// Empty unless it is an array, a buffer or a torch tensor in this process's ordinary memory.
std::optional<tensor> plain_tensor(nb::handle given, bool writable);

std::uint32_t whole_from(const char* name, nb::handle given);
bool flag_from(const char* name, nb::handle given);
std::string optional_text_from(const char* name, nb::handle given);
std::string raw_from(const char* name, nb::handle given);
duration duration_from(const char* name, nb::handle given);

/// A `timeout` for which None means no limit.
duration limit_from(nb::handle given);

tensor tensor_from(const char* name, nb::handle given, bool writable);

/// From one tensor, or from a list or tuple of them.
std::vector<tensor> tensors_from(const char* name, nb::handle given, bool writable);

/// While it lives, this thread's calls follow `backends.use` and `towpath.request_id`. Python keeps
/// those itself, by task and not by thread.
class caller_context {
public:
  caller_context();

private:
  std::optional<scoped_request_id> named_;
  std::optional<scoped_backend> chosen_;
};

} // namespace towpath::python
