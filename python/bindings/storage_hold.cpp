#include <towpath/python/bindings/storage_hold.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/python/bindings/pending_call.hpp>

namespace towpath::python {
namespace {

constinit interned resize_name{"resize_"};

/// Stands in for one storage's `resize_`.
struct resize_guard {
  user_object storage;
  std::size_t holds = 0;
  std::uint32_t depth = fork_depth;
};

nb::object resize(const resize_guard& guard, nb::handle size) {
  drop_ended_users(guard.storage);
  if (guard.holds != 0 && guard.depth == fork_depth)
    throw raised{fail(errc::invalid_argument,
                      "cannot resize a storage that Towpath is using; first wait for the put or "
                      "get, or close the KVWorker. A put with stage=True needs no wait")};
  return call_python(guard.storage.type().attr("resize_"), nb::handle{guard.storage}, size);
}

} // namespace

// Delegating has the destructor run if this throws.
storage_hold::storage_hold(const std::vector<tensor>& tensors) : storage_hold() {
  for (const auto& each : tensors) {
    if (!each.storage.is_valid())
      continue;
    auto attributes = nb::steal(PyObject_GenericGetDict(each.storage.ptr(), nullptr));
    if (!attributes.is_valid())
      throw nb::python_error{};
    auto guard = nb::borrow(PyDict_GetItem(attributes.ptr(), resize_name.get()));
    if (!guard.is_valid()) {
      guard = nb::cast(resize_guard{each.storage});
      if (PyDict_SetItem(attributes.ptr(), resize_name.get(), guard.ptr()) != 0)
        throw nb::python_error{};
    } else if (!nb::isinstance<resize_guard>(guard)) {
      continue;
    }
    guarded_.emplace_back(std::move(attributes), guard);
    ++nb::inst_ptr<resize_guard>(guard)->holds;
  }
}

storage_hold::~storage_hold() {
  for (const auto& [attributes, guard] : guarded_)
    if (--nb::inst_ptr<resize_guard>(guard)->holds == 0 &&
        guard.is(PyDict_GetItem(attributes.ptr(), resize_name.get())))
      PyDict_DelItem(attributes.ptr(), resize_name.get());
}

void bind_storage_hold(nb::module_& module) {
  nb::class_<resize_guard>{module, "ResizeGuard"}.def("__call__", resize, nb::arg("size").none());
  nb::class_<storage_hold>{module, "StorageHold"}.def(nb::init<const std::vector<tensor>&>());
}

} // namespace towpath::python
