#include <towpath/transports/transport.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/range_copy.hpp>

#include <algorithm>

namespace towpath {
namespace {

result<transfer_report> run_stages(transport* path, channel_id channel,
                                   const transfer_request& request,
                                   const std::function<bool()>& stopped) {
  transfer_request stage{request.direction, request.remote,  {},
                         request.pages,     request.kernels, request.gpu};
  transfer_report total{.current = request.pages.size()};
  std::uint32_t begin = 0;
  for (std::size_t index = 0; index < request.stage_ends.size(); ++index) {
    if (stopped())
      return fail(errc::cancelled, "the transfer was stopped");
    const auto& whole = *request.layout;
    const auto first = whole.groups.begin() + std::exchange(begin, request.stage_ends[index]);
    stage.layout = std::make_shared<packed_layout>(
        packed_layout{{first, whole.groups.begin() + begin}, whole.record_bytes, whole.checksums});
    TOWPATH_TRY(part, path->transfer(channel, stage, stopped));
    total.checksums.resize(part.checksums.size());
    std::ranges::transform(total.checksums, part.checksums, total.checksums.begin(), std::plus{});
    total.current = std::min(total.current, part.current);
    if (request.on_stage && total.current == request.pages.size())
      request.on_stage(index);
  }
  return total;
}

/// `path` may be null for a request that has a `local_work`.
result<transfer_report> run_over(transport* path, channel_id channel, transfer_request& request,
                                 time_point deadline) {
  if (!request.gate.begin() || (path == nullptr && !request.local_work))
    return fail(errc::cancelled, "the transfer was stopped");
  const auto stopped = [&request, deadline] {
    return request.gate.stopped() || (deadline != never && steady_clock::now() >= deadline);
  };
  TOWPATH_CHECK(request.gpu.wait_until_ready(stopped));
  if (request.local_work)
    return request.local_work(request, stopped);
  const bool at_once = request.stage_ends.empty() || (request.gpu && path->maps_arenas());
  return at_once ? path->transfer(channel, request, stopped)
                 : run_stages(path, channel, request, stopped);
}

} // namespace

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

result<std::shared_ptr<transport>> make_transport(const std::string& name,
                                                  const transport_config& config) {
  TOWPATH_TRY(make, backend_registry::global().implementation<transport_factory>(
                        {"transport", config.gpu ? "pull" : "transfer"},
                        backend_choice::current_or("transport", name)));
  return make(config);
}

error needs_staging() {
  return fail(errc::not_implemented, "this transport cannot read the tensor's GPU");
}

result<transfer_report> run_transfer(transport& path, channel_id channel, transfer_request& request,
                                     time_point deadline) {
  return run_over(&path, channel, request, deadline);
}

result<transfer_report> run_local_copy(transfer_request& request, time_point deadline) {
  return run_over(nullptr, {}, request, deadline);
}

result<transfer_report> run_transfer(transport& path, channel_id channel, pull_request& request) {
  if (!request.gate.begin())
    return fail(errc::cancelled, "the transfer was stopped");
  const auto stopped = [&request] { return request.gate.stopped(); };
  TOWPATH_CHECK(request.gpu.wait_until_ready(stopped));
  TOWPATH_CHECK(gpu::holds(request.destination) ? path.pull_to_gpu(channel, request, stopped)
                                                : path.pull(channel, request, stopped));
  return transfer_report{};
}

} // namespace towpath
