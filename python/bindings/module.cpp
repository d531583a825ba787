#include <towpath/python/bindings/common.hpp>

#include <towpath/core/text.hpp>

NB_MODULE(_native, module) { // NOLINT(performance-unnecessary-value-param)
  using namespace towpath::python;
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
  bind_tensor(module);
  bind_operation(module);
  bind_relay(module);
  bind_mover_relay(module);
  bind_kv_cache(module);
  bind_kv_worker(module);
  bind_experts(module);
  bind_registry(module);
}
