#pragma once

#include <towpath/client/relay.hpp>
#include <towpath/node/node_config.hpp>

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <unistd.h>

#include <algorithm>
#include <atomic>

// `towpath._native` is internal. The package's Python code is the API, and keeps tensors alive.
namespace towpath::python {

namespace nb = nanobind;

/// Becomes the `towpath.Error` for its code.
struct raised : std::exception {
  explicit raised(error cause) : failure(std::move(cause)) {}

  error failure;
};

inline void unwrap(const status& outcome) {
  if (!outcome)
    throw raised{outcome.error()};
}

template <class T>
T unwrap(result<T> outcome) {
  if (!outcome)
    throw raised{outcome.error()};
  return std::move(*outcome);
}

/// Once the interpreter is exiting, CPython ends any other thread that takes the GIL, by unwinding
/// its stack. The destructors further up would abort the process, so the thread stays here instead.
template <class Call>
[[gnu::noinline]] auto park_if_ended(Call call) {
  struct guard {
    ~guard() {
      while (!returned)
        ::pause();
    }

    volatile bool returned = false;
  } watch;
  const auto answer = call();
  watch.returned = true;
  return answer;
}

template <class Work>
auto without_gil(const Work& work) {
  struct release {
    ~release() {
      park_if_ended([this] {
        PyEval_RestoreThread(state);
        return true;
      });
    }

    PyThreadState* state = PyEval_SaveThread();
  } const released;
  return work();
}

/// Calls Python code, during which the interpreter may begin to exit.
template <class... Arguments>
nb::object call_python(nb::handle function, const Arguments&... arguments) {
  const auto packed = nb::make_tuple(arguments...);
  auto* answer = park_if_ended([&] { return PyObject_CallObject(function.ptr(), packed.ptr()); });
  if (answer == nullptr)
    throw nb::python_error{};
  return nb::steal(answer);
}

inline std::string text_of(const nb::bytes& bytes) {
  return {bytes.c_str(), bytes.size()};
}

inline duration seconds(double count) {
  return std::chrono::duration_cast<duration>(
      std::chrono::duration<double>{std::clamp(count, 0.0, 1e8)});
}

/// Owns something that has threads. A forked child has none of them, so there it can be neither
/// used nor destroyed.
template <class T>
class process_bound {
public:
  explicit process_bound(std::shared_ptr<T> object)
      : object_(new std::shared_ptr<T>{std::move(object)}) {}
  process_bound(process_bound&&) noexcept = default;
  ~process_bound() { reset(); }

  /// A copy, since another thread may reset this while the GIL is released.
  std::shared_ptr<T> get() const {
    if (::getpid() != owner_)
      throw raised{
          {errc::stale_handle, "this object was made before a fork; make a new one in the child"}};
    if (!object_)
      throw raised{{errc::cancelled, "this object is closed"}};
    return *object_;
  }

  void reset() {
    auto last = std::move(object_);
    if (::getpid() != owner_)
      static_cast<void>(last.release());
    else if (last)
      without_gil([&last] { last = nullptr; });
  }

private:
  std::unique_ptr<std::shared_ptr<T>> object_;
  pid_t owner_ = ::getpid();
};

/// A Python object's memory, which it keeps alive.
struct tensor {
  tensor_view view;
  nb::ndarray<nb::ro> owner;
  /// A torch tensor's, since assigning to the tensor's `data` would free it.
  nb::object storage = nb::none();
};

std::vector<tensor_view> views_of(const std::vector<const tensor*>& tensors);

/// An object with `__dlpack__`, which keeps the lease.
nb::object export_tensor(const tensor_view& view, const std::shared_ptr<void>& lease,
                         bool writable);

/// Any call in flight. A call on the KV cache is dressed as a relay's.
struct pending_call {
  process_bound<relay_operation> operation;
  /// A KV call's outcome, once it has ended.
  std::function<result<std::size_t>()> count;
  /// How long a KV call took, which whoever polls for its end cannot tell.
  std::shared_ptr<const std::atomic<double>> seconds;
};

/// Stands for Python objects in a `keep_alive`, which is dropped on threads that have no GIL. Its
/// end tells a notifier, and Python then drops the objects.
struct claim {
  std::shared_ptr<void> owner;
};

/// A put's metadata as users get it.
nb::dict describe(const relay_metadata& metadata);

/// Keys of the configuration file, each with its values as text.
using setting_list = std::vector<std::pair<std::string, std::vector<std::string>>>;

node_config config_of(const setting_list& given);

void bind_experts(nb::module_& module);
void bind_tensor(nb::module_& module);
void bind_operation(nb::module_& module);
void bind_relay(nb::module_& module);
void bind_mover_relay(nb::module_& module);
void bind_kv_cache(nb::module_& module);
void bind_kv_worker(nb::module_& module);
void bind_registry(nb::module_& module);

} // namespace towpath::python
