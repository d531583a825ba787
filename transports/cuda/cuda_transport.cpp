#include <towpath/transports/cuda/cuda_transport.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/gpu/range_copy.hpp>
#include <towpath/core/random.hpp>
#include <towpath/transports/cuda/mapping_cache.hpp>
#include <towpath/transports/forwarding_transport.hpp>
#include <towpath/transports/shm/shm_transport.hpp>

namespace towpath::cuda {
namespace {

constexpr auto mapping_idle_time = std::chrono::seconds{2};

class cuda_transport final : public forwarding_transport {
public:
  cuda_transport(std::shared_ptr<transport> channels, std::shared_ptr<gpu::port> own,
                 duration keep_open)
      : forwarding_transport("cuda", std::move(channels)), own_(std::move(own)),
        mappings_(keep_open) {}

  result<exposure> expose(channel_id channel, const tensor_view& tensor) override {
    if (tensor.device != own_->id())
      return inner().expose(channel, tensor);
    const auto shared = own_->hardware().share(gpu::address_of(tensor.data));
    if (!shared)
      return error{errc::not_implemented, shared.error().message};
    wire_writer key;
    key(self_, shared->start, shared->size, shared->key);
    return exposure{{0, gpu::address_of(tensor.data) - shared->start, tensor.type, tensor.shape,
                     tensor.strides, key.take()}};
  }

private:
  status pull_from_gpu(channel_id, const pull_request& request,
                       const std::function<bool()>& stopped) override {
    peer_allocation wanted;
    wire_reader key{request.source.key};
    key(wanted.process, wanted.start, wanted.size, wanted.handle);
    if (!key.complete())
      return fail(errc::protocol, "the key of the sender's tensor is malformed");
    auto& way = gpu::holds(request.destination) ? *request.gpu.way : *own_;
    const auto mapped = mappings_.open(way.hardware(), wanted);
    if (!mapped)
      return error{errc::not_implemented, mapped.error().message};
    const auto offset = request.source.address;
    auto source = request.source.view_at(gpu::pointer_to(mapped->start + offset));
    source.device = way.id();
    if (!source.validate() || request.range.end > source.bytes() || offset > mapped->size ||
        offset < static_cast<std::uint64_t>(-reach_of(source).first) ||
        offset + reach_of(source).second > mapped->size)
      return fail(errc::protocol, "a tensor lies outside the sender's memory");
    return gpu::copy_range(way, request.destination, source, request.range, request.kernels,
                           stopped);
  }

  std::shared_ptr<gpu::port> own_;
  incarnation self_ = new_incarnation();
  mapping_cache mappings_;
};

} // namespace

std::shared_ptr<transport> over_channels(std::shared_ptr<transport> inner,
                                         std::shared_ptr<gpu::port> own, duration keep_open) {
  return std::make_shared<cuda_transport>(std::move(inner), std::move(own), keep_open);
}

result<std::shared_ptr<transport>> make_cuda_transport(const transport_config& config) {
  if (!config.gpu)
    return fail(errc::invalid_argument, "the cuda transport needs a GPU as its device");
  // The shm transport may be listening beside it.
  auto beside = config;
  beside.socket_path += config.socket_path.empty() ? "" : ".cuda";
  TOWPATH_TRY(channels, shm::make_shm_transport(beside));
  return over_channels(channels, config.gpu, mapping_idle_time);
}

backend cuda_backend() {
  return gpu_transport_backend("cuda", 150, make_cuda_transport,
                               gpu::probe_for(gpu::library::driver));
}

} // namespace towpath::cuda
