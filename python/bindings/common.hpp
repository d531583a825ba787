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
#include <array>
#include <atomic>

// `towpath._native` is internal. The package's Python code is the API. Its frequent calls pass
// their arguments on as they are, to one function here.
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

/// A function in the package's Python code. It must be declared at namespace scope.
class python_function {
public:
  python_function(const char* module, const char* name) noexcept
      : module_(module), name_(name), older_(std::exchange(newest, this)) {}

  /// The package calls this once it is imported, since an import may fail later, as at exit.
  static void find_all() {
    for (auto* each = newest; each != nullptr; each = each->older_)
      each->found_ = nb::getattr(nb::module_::import_(each->module_), each->name_).release();
  }

  nb::handle get() const { return found_; }

  template <class... Arguments>
  nb::object operator()(const Arguments&... arguments) const {
    return call_python(found_, arguments...);
  }

private:
  static inline python_function* newest = nullptr;

  const char* module_;
  const char* name_;
  python_function* older_;
  nb::handle found_;
};

/// A string that is made only once, for a key or an attribute's name.
class interned {
public:
  constexpr explicit interned(const char* text) : text_(text) {}

  PyObject* get() {
    if (made_ == nullptr && (made_ = PyUnicode_InternFromString(text_)) == nullptr)
      throw nb::python_error{};
    return made_;
  }

private:
  const char* text_;
  PyObject* made_ = nullptr;
};

/// A reference to a user's object. Dropping one can run any code, and torch then releases the GIL.
class user_object : public nb::object {
public:
  user_object() = default;
  user_object(nb::object given) : nb::object(std::move(given)) {}
  user_object(const user_object&) = default;
  user_object(user_object&&) = default;
  user_object& operator=(const user_object&) = default;
  user_object& operator=(user_object&&) = default;

  ~user_object() {
    if (is_valid())
      park_if_ended([this] {
        Py_DECREF(release().ptr());
        return true;
      });
  }
};

inline std::string text_of(const nb::bytes& bytes) {
  return {bytes.c_str(), bytes.size()};
}

inline duration seconds(double count) {
  return std::chrono::duration_cast<duration>(
      std::chrono::duration<double>{std::clamp(count, 0.0, 1e8)});
}

/// How many forks lie between this process and the one that loaded the module. Asking for the
/// process's id instead would be a system call.
inline std::uint32_t fork_depth = 0;

/// Owns something that has threads. A forked child has none of them, so there it can be neither
/// used nor destroyed.
template <class T>
class process_bound {
public:
  explicit process_bound(std::shared_ptr<T> object) : object_(std::move(object)) {}
  process_bound(process_bound&&) noexcept = default;
  ~process_bound() { reset(); }

  bool is_inherited() const { return depth_ != fork_depth; }

  /// A copy, since another thread may reset this while the GIL is released.
  std::shared_ptr<T> get() const {
    if (is_inherited())
      throw raised{
          {errc::stale_handle, "this object was made before a fork; make a new one in the child"}};
    if (!object_)
      throw raised{{errc::cancelled, "this object is closed"}};
    return object_;
  }

  void reset() {
    auto last = std::move(object_);
    // A lease owns something although it points to nothing.
    if (last.use_count() == 0)
      return;
    if (is_inherited()) {
      // Nothing destroys what is put here.
      alignas(std::shared_ptr<T>) std::array<std::byte, sizeof last> abandoned{};
      new (abandoned.data()) std::shared_ptr<T>{std::move(last)};
    } else if (may_block(last.get())) {
      without_gil([&last] { last = nullptr; });
    }
  }

private:
  static bool may_block(const void*) { return true; }
  static bool may_block(const relay_operation* operation) {
    return !operation->completion().reached(relay_step::ended);
  }

  std::shared_ptr<T> object_;
  std::uint32_t depth_ = fork_depth;
};

/// A Python object's memory, which it keeps alive.
struct tensor {
  tensor_view view;
  /// The memory's owner is one of these two.
  nb::ndarray<nb::ro> imported;
  user_object owner;
  /// A torch tensor's, since assigning to the tensor's `data` would free it.
  user_object storage;
};

std::vector<tensor_view> views_of(const std::vector<const tensor*>& tensors);
std::vector<tensor_view> views_of(const std::vector<tensor>& tensors);

/// Of tensors that nothing has validated yet, so it is good only for deciding how to wait.
std::uint64_t rough_bytes(const std::vector<tensor>& tensors);

/// Keeps a torch tensor's storage, of `size` bytes at `address`. Throws unless the view lies in it.
void hold_storage(tensor& self, nb::object storage, std::uintptr_t address, std::uint64_t size);

/// `check_apart` for views that may be invalid.
status check_views_apart(std::span<const tensor_view> written, std::span<const tensor_view> read);

/// An object with `__dlpack__`, which keeps the lease.
nb::object export_tensor(const tensor_view& view, const std::shared_ptr<void>& lease,
                         bool writable);

/// Stands for Python objects in a `keep_alive`, which is dropped on threads that have no GIL. Its
/// end tells a notifier, and Python then drops the objects.
struct claim {
  std::shared_ptr<void> owner;
};

/// Keys of the configuration file, each with its values as text.
using setting_list = std::vector<std::pair<std::string, std::vector<std::string>>>;

node_config config_of(const setting_list& given);

void bind_experts(nb::module_& module);
void bind_tensor(nb::module_& module);
void bind_plain_tensors(nb::module_& module);
void bind_storage_hold(nb::module_& module);
void bind_operation(nb::module_& module);
void bind_metadata(nb::module_& module);
void bind_relay(nb::module_& module);
void bind_mover_relay(nb::module_& module);
void bind_kv_cache(nb::module_& module);
void bind_kv_worker(nb::module_& module);
void bind_registry(nb::module_& module);

} // namespace towpath::python
