#include <towpath/transports/transport.hpp>

#include <towpath/core/fail.hpp>

namespace towpath {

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

} // namespace towpath
