#include <towpath/transports/transport.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/range_copy.hpp>
#include <towpath/core/os/process_setup.hpp>

namespace towpath {
namespace {

error only_frames() {
  return fail(errc::no_capable_backend, "this transport carries only frames; use another");
}

} // namespace

result<transfer_report> transport::transfer(channel_id, const transfer_request&,
                                            const std::function<bool()>&) {
  return only_frames();
}

result<exposure> transport::expose(channel_id, const tensor_view&) {
  return only_frames();
}

status transport::pull(channel_id, const pull_request&, const std::function<bool()>&) {
  return only_frames();
}

void transport::start_transfer(channel_id channel, const transfer_request& request,
                               const std::function<bool()>& stopped,
                               const transfer_callback& done) {
  done(transfer(channel, request, stopped));
}

void transport::start_pull(channel_id channel, const pull_request& request,
                           const std::function<bool()>& stopped, const transfer_callback& done) {
  const auto pulled = gpu::holds(request.destination) ? pull_to_gpu(channel, request, stopped)
                                                      : pull(channel, request, stopped);
  done(pulled ? result<transfer_report>{transfer_report{}} : pulled.error());
}

status transport::pull_to_gpu(channel_id channel, const pull_request& request,
                              const std::function<bool()>& stopped) {
  const auto fill = [&](const tensor_view& staged, byte_range piece) {
    return pull(channel, {request.source, staged, piece, request.kernels}, stopped);
  };
  return gpu::upload(*request.gpu.way, request.destination, request.range, fill, stopped);
}

backend cpu_transport_backend(std::string name, int priority, transport_factory make) {
  return {.kind = "transport",
          .name = std::move(name),
          .priority = priority,
          .operations = {{"frames", {}}, {"transfer", {}}, {"pull", {}}},
          .implementation = std::move(make)};
}

backend gpu_transport_backend(std::string name, int priority, transport_factory make,
                              std::function<std::optional<std::string>()> probe) {
  auto needs = backend_constraints::on_devices({device_kind::cuda}, "device");
  needs.probe = std::move(probe);
  return {.kind = "transport",
          .name = std::move(name),
          .priority = priority,
          .operations = {{"pull", needs}},
          .implementation = std::move(make)};
}

status register_transport(std::string name, transport_factory make, int priority) {
  if (name.empty() || !make)
    return fail(errc::invalid_argument, "a transport needs a name and a factory to be registered");
  return backend_registry::global().add(
      cpu_transport_backend(std::move(name), priority, std::move(make)));
}

result<std::shared_ptr<transport>> make_transport(const std::string& name,
                                                  const transport_config& config) {
  TOWPATH_TRY(make, backend_registry::global().implementation<transport_factory>(
                        {"transport", config.gpu ? "pull" : "transfer"},
                        backend_choice::current_or("transport", name)));
  return guarded_open([&] { return make(config); });
}

error needs_staging() {
  return fail(errc::not_implemented, "this transport cannot read the tensor's GPU");
}

} // namespace towpath
