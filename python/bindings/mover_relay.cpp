#include <towpath/python/bindings/common.hpp>

#include <towpath/client/relay_types.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/transports/mover_transport.hpp>

// The only place where Towpath's threads run Python. They hold no lock meanwhile, and a thread that
// waits for them has released the GIL and gives up in time.
namespace towpath::python {
namespace {

/// Does nothing once the interpreter is exiting.
template <class Work>
status with_gil(Work work) {
  if (Py_IsInitialized() == 0)
    return fail(errc::cancelled, "Python is exiting");
  const auto state = park_if_ended(PyGILState_Ensure);
  status outcome;
  try {
    work();
  } catch (const nb::python_error& problem) {
    const nb::str text{problem.value()};
    outcome = error{problem.matches(nb::module_::import_("towpath._errors").attr("InvalidArgument"))
                        ? errc::invalid_argument
                        : errc::io,
                    nb::len(text) != 0 ? text.c_str() : nb::type_name(problem.type()).c_str()};
  }
  PyGILState_Release(state);
  return outcome;
}

nb::bytes bytes_of(const std::string& text) {
  return nb::bytes{text.data(), text.size()};
}

std::uintptr_t address_of(std::span<std::byte> memory) {
  return reinterpret_cast<std::uintptr_t>(memory.data());
}

/// Calls an `Engine` of `towpath._foreign_relays`.
class python_mover final : public byte_mover {
public:
  /// Takes over a reference to `engine`.
  explicit python_mover(nb::handle engine) : engine_(engine) {}
  python_mover(const python_mover&) = delete;
  python_mover& operator=(const python_mover&) = delete;

  ~python_mover() override {
    static_cast<void>(with_gil([this] { call_python(nb::steal(engine_).attr("close")); }));
  }

  status register_memory(std::span<std::byte> memory) override {
    return with_gil(
        [&] { call_python(engine_.attr("register_memory"), address_of(memory), memory.size()); });
  }

  result<std::string> describe() override {
    std::string description;
    TOWPATH_CHECK(
        with_gil([&] { description = text_of(nb::bytes{call_python(engine_.attr("describe"))}); }));
    return description;
  }

  status read(const std::string& peer, std::uint64_t address, std::span<std::byte> into) override {
    return with_gil([&] {
      call_python(engine_.attr("read"), bytes_of(peer), address, address_of(into), into.size());
    });
  }

  void drop(const std::string& peer) override {
    static_cast<void>(with_gil([&] { call_python(engine_.attr("drop"), bytes_of(peer)); }));
  }

private:
  nb::handle engine_;
};

/// Returns the relay, and a function that gives the bytes which its reads have in quarantine.
nb::tuple create_mover_relay(const std::string& name, const relay_options& options,
                             const nb::callable& start_engine) {
  const auto quarantined = std::make_shared<std::atomic<std::uint64_t>>(0);
  const auto start = [&](const transport_config& config) -> result<std::shared_ptr<transport>> {
    nb::handle engine;
    TOWPATH_CHECK(
        with_gil([&] { engine = call_python(start_engine, config.advertise_host).release(); }));
    return make_mover_transport(name, std::make_unique<python_mover>(engine), config, quarantined);
  };
  const transport_factory make = [&](const transport_config& config) {
    auto made = start(config);
    return made ? made : about(name + " did not start", made.error());
  };
  process_bound<relay> made{
      unwrap(without_gil([&] { return create_native_relay(options, name, make); }))};
  return nb::make_tuple(std::move(made),
                        nb::cpp_function([quarantined] { return quarantined->load(); }));
}

} // namespace

void bind_mover_relay(nb::module_& module) {
  module.attr("MOVER_VERSION") = mover_version;
  module.def("create_mover_relay", create_mover_relay);
}

} // namespace towpath::python
