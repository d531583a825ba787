#include <towpath/python/bindings/common.hpp>

#include <towpath/core/text.hpp>

#include <pthread.h>

NB_MODULE(_native, module) { // NOLINT(performance-unnecessary-value-param)
  using namespace towpath::python;
  if (::pthread_atfork(nullptr, nullptr, [] { ++fork_depth; }) != 0)
    throw std::bad_alloc{};
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const raised& problem) {
      const auto made = call_python(nb::module_::import_("towpath._errors").attr("from_code"),
                                    std::string{to_string(problem.failure.code)},
                                    towpath::printable(problem.failure.message));
      PyErr_SetObject(made.type().ptr(), made.ptr());
    }
  });
  module.def("find_python_functions", python_function::find_all);
  bind_tensor(module);
  bind_plain_tensors(module);
  bind_storage_hold(module);
  bind_operation(module);
  bind_metadata(module);
  bind_relay(module);
  bind_mover_relay(module);
  bind_kv_cache(module);
  bind_kv_worker(module);
  bind_experts(module);
  bind_registry(module);
}
