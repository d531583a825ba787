#include <towpath/transports/transport.hpp>

#include <towpath/core/fail.hpp>

namespace towpath {

backend cpu_transport_backend(std::string name, int priority, transport_factory make) {
  const auto cpu_only = backend_constraints::on_devices({device_kind::cpu});
  return {.kind = "transport",
          .name = std::move(name),
          .priority = priority,
          .operations = {{"frames", {}}, {"transfer", cpu_only}},
          .implementation = std::move(make)};
}

result<std::shared_ptr<transport>> make_transport(const std::string& name,
                                                  const transport_config& config) {
  TOWPATH_TRY(make, backend_registry::global().implementation<transport_factory>(
                        {"transport", "transfer"}, backend_choice::current_or("transport", name)));
  return make(config);
}

result<transfer_report> run_transfer(transport& path, channel_id channel, transfer_request& request,
                                     time_point deadline) {
  if (!request.gate.begin())
    return fail(errc::cancelled, "the transfer was stopped");
  return path.transfer(channel, request, [&request, deadline] {
    return request.gate.stopped() || (deadline != never && steady_clock::now() >= deadline);
  });
}

result<transfer_report> run_transfer(transport& path, channel_id channel, pull_request& request) {
  if (!request.gate.begin())
    return fail(errc::cancelled, "the transfer was stopped");
  TOWPATH_CHECK(path.pull(channel, request, [&request] { return request.gate.stopped(); }));
  return transfer_report{};
}

} // namespace towpath
