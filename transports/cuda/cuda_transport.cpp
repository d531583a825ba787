#include <towpath/transports/cuda/cuda_transport.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/gpu/range_copy.hpp>
#include <towpath/core/random.hpp>
#include <towpath/transports/arena.hpp>
#include <towpath/transports/cuda/loan_table.hpp>
#include <towpath/transports/cuda/mapping_cache.hpp>
#include <towpath/transports/forwarding_transport.hpp>
#include <towpath/transports/shm/shm_transport.hpp>
#include <towpath/transports/staging.hpp>

namespace towpath::cuda {
namespace {

constexpr auto loan_idle_time = std::chrono::seconds{2};

/// Describes tensors on a GPU to a peer, and reads those of a peer.
class ipc_transport : public forwarding_transport {
public:
  ipc_transport(std::shared_ptr<transport> channels, std::shared_ptr<gpu::port> own)
      : forwarding_transport("cuda", std::move(channels)), own_(std::move(own)) {}

  result<exposure> expose(channel_id channel, const tensor_view& tensor) override {
    if (!gpu::holds(tensor))
      return inner().expose(channel, tensor);
    if (tensor.device != own_->id())
      return fail(errc::not_implemented,
                  "the tensor is on GPU {}, and the relay's device is GPU {}", tensor.device.index,
                  own_->id().index);
    const auto shared = own_->hardware().share(gpu::address_of(tensor.data));
    if (!shared)
      return fail(errc::not_implemented,
                  "CUDA IPC takes only memory from cudaMalloc, which PyTorch's "
                  "expandable_segments is not ({})",
                  shared.error().message);
    wire_writer key;
    key(self_, shared->start, shared->size, shared->key);
    exposure exposed{{0, gpu::address_of(tensor.data) - shared->start, tensor.type, tensor.shape,
                      tensor.strides, key.take()}};
    TOWPATH_CHECK(lend(channel, *shared, exposed));
    return exposed;
  }

  std::shared_ptr<const arena> peer_arena(channel_id channel) override {
    return inner().peer_arena(channel);
  }

protected:
  virtual status lend(channel_id, const gpu::shared_allocation&, exposure&) { return {}; }

  virtual result<gpu::memory> open(channel_id, loan_number, gpu::device& into,
                                   const std::vector<std::byte>& handle) {
    return into.open_shared(handle);
  }

private:
  status pull_from_gpu(channel_id channel, const pull_request& request,
                       const std::function<bool()>& stopped) override {
    incarnation sender{};
    gpu::shared_allocation wanted;
    wire_reader key{request.source.key};
    key(sender, wanted.start, wanted.size, wanted.key);
    if (!key.complete())
      return fail(errc::protocol, "the key of the sender's tensor is malformed");
    auto& way = gpu::holds(request.destination) ? *request.gpu.way : *own_;
    const auto mapped = open(channel, request.source.region, way.hardware(), wanted.key);
    if (!mapped) {
      const auto& [code, message] = mapped.error();
      return error{code == errc::io || code == errc::out_of_memory ? stage_this_time : code,
                   message};
    }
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
  /// Receivers of the first release tell senders apart by it.
  incarnation self_ = new_incarnation();
};

/// Adds the loans, by which a receiver keeps a sender's memory open between pulls.
class cuda_transport final : public ipc_transport,
                             public transport_events,
                             public std::enable_shared_from_this<cuda_transport> {
public:
  cuda_transport(const std::shared_ptr<transport>& channels, const transport_config& config)
      : ipc_transport(channels, config.gpu),
        loans_(std::make_shared<loan_table>(channels, loan_idle_time,
                                            config.exported ? config.exported->bytes().size() : 0)),
        mappings_(channels) {}

  void start(std::shared_ptr<transport_events> events) override {
    events_ = std::move(events);
    inner().start(shared_from_this());
  }

  void stop() override {
    stopping_ = true;
    mappings_.shut();
    loans_->shut();
    inner().stop();
    // A channel may have opened meanwhile.
    mappings_.shut();
    events_ = nullptr;
  }

  result<channel_id> dial(const channel_ticket& ticket) override {
    const std::lock_guard lock{mutex_};
    TOWPATH_TRY(channel, inner().dial(ticket));
    dialing_.insert(channel);
    return channel;
  }

private:
  status lend(channel_id channel, const gpu::shared_allocation& allocation,
              exposure& exposed) override {
    return loans_->lend(channel, allocation, exposed);
  }

  result<gpu::memory> open(channel_id channel, loan_number number, gpu::device& into,
                           const std::vector<std::byte>& handle) override {
    // A sender of the first release may free its memory as soon as the get has ended.
    return number == 0 ? into.open_shared(handle) : mappings_.open(channel, number, into, handle);
  }

  bool end_dialing(channel_id channel) {
    const std::lock_guard lock{mutex_};
    return dialing_.erase(channel) != 0;
  }

  void on_opened(channel_id channel) override {
    if (end_dialing(channel))
      mappings_.on_opened(channel);
    if (!stopping_)
      events_->on_opened(channel);
  }

  void on_frame(channel_id channel, frame content) override {
    if (!is_notice(content)) {
      if (!stopping_)
        events_->on_frame(channel, std::move(content));
    } else if (const auto handled = on_notice(channel, content); !handled) {
      close(channel, handled.error());
    }
  }

  status on_notice(channel_id channel, const frame& received) {
    TOWPATH_TRY(content, decode_notice(received));
    if (content.wanted == verb::recall)
      return mappings_.on_recall(channel, content.loan);
    if (content.wanted == verb::hello)
      loans_->on_hello(channel);
    else
      loans_->on_returned(channel, content.loan);
    return {};
  }

  void on_closed(channel_id channel, const error& reason) override {
    end_dialing(channel);
    mappings_.on_closed(channel);
    loans_->on_closed(channel);
    if (!stopping_)
      events_->on_closed(channel, reason);
  }

  std::shared_ptr<loan_table> loans_;
  mapping_cache mappings_;
  std::shared_ptr<transport_events> events_;
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::set<channel_id> dialing_;
};

} // namespace

std::shared_ptr<transport> over_channels(std::shared_ptr<transport> inner,
                                         std::shared_ptr<gpu::port> own) {
  return std::make_shared<ipc_transport>(std::move(inner), std::move(own));
}

result<std::shared_ptr<transport>> make_cuda_transport(const transport_config& config) {
  if (!config.gpu)
    return fail(errc::invalid_argument, "the cuda transport needs a GPU as its device");
  // The shm transport may be listening beside it.
  auto beside = config;
  beside.socket_path += config.socket_path.empty() ? "" : ".cuda";
  TOWPATH_TRY(channels, shm::make_shm_transport(beside));
  return std::shared_ptr<transport>{std::make_shared<cuda_transport>(channels, config)};
}

backend cuda_backend() {
  return gpu_transport_backend("cuda", 150, make_cuda_transport,
                               gpu::probe_for(gpu::library::driver));
}

} // namespace towpath::cuda
