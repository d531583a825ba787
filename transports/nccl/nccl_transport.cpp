#include <towpath/transports/nccl/nccl_transport.hpp>

#include <towpath/core/executor.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/transports/forwarding_transport.hpp>
#include <towpath/transports/nccl/link.hpp>
#include <towpath/transports/tcp/tcp_transport.hpp>

namespace towpath::nccl {
namespace {

constexpr unsigned sending_threads = 16;

class nccl_transport final : public forwarding_transport,
                             public transport_events,
                             public std::enable_shared_from_this<nccl_transport> {
public:
  nccl_transport(std::shared_ptr<transport> channels, std::shared_ptr<gpu::port> own)
      : forwarding_transport("nccl", std::move(channels)), own_(std::move(own)) {}

  void start(std::shared_ptr<transport_events> events) override {
    events_ = std::move(events);
    inner().start(shared_from_this());
  }

  void stop() override {
    inner().stop();
    std::unique_lock lock{mutex_};
    const auto last = std::exchange(links_, {});
    lock.unlock();
    for (const auto& [channel, each] : last)
      each->mark_closed();
    senders_ = nullptr;
    events_ = nullptr;
  }

  result<channel_id> dial(const channel_ticket& ticket) override {
    const std::lock_guard lock{mutex_};
    TOWPATH_TRY(channel, inner().dial(ticket));
    links_.emplace(channel, std::make_shared<link>(inner(), channel, *own_, true));
    return channel;
  }

  result<exposure> expose(channel_id channel, const tensor_view& tensor) override {
    if (tensor.device != own_->id())
      return inner().expose(channel, tensor);
    TOWPATH_TRY(peer, find(channel));
    return peer->expose(tensor);
  }

  bool is_asynchronous() const override { return inner().is_asynchronous(); }

private:
  status pull_from_gpu(channel_id channel, const pull_request& request,
                       const gpu::stop_check& stopped) override {
    TOWPATH_TRY(peer, find(channel));
    return peer->pull(request, stopped);
  }

  void on_opened(channel_id channel) override {
    std::unique_lock lock{mutex_};
    links_.try_emplace(channel, std::make_shared<link>(inner(), channel, *own_, false));
    lock.unlock();
    events_->on_opened(channel);
  }

  void on_closed(channel_id channel, const error& reason) override {
    std::unique_lock lock{mutex_};
    if (const auto ended = links_.extract(channel)) {
      ended.mapped()->mark_closed();
      senders_->post([last = ended.mapped()] { last->release(); });
    }
    lock.unlock();
    events_->on_closed(channel, reason);
  }

  void on_frame(channel_id channel, frame content) override {
    if (content.kind != frame_kind::notice || content.call != own_call)
      return events_->on_frame(channel, std::move(content));
    if (const auto peer = find(channel))
      if (auto work = (*peer)->on_notice(content.payload))
        senders_->post(std::move(work));
  }

  result<std::shared_ptr<link>> find(channel_id channel) {
    const std::lock_guard lock{mutex_};
    const auto found = links_.find(channel);
    if (found == links_.end())
      return closed_channel();
    return found->second;
  }

  std::shared_ptr<gpu::port> own_;
  std::shared_ptr<transport_events> events_;
  std::mutex mutex_;
  std::map<channel_id, std::shared_ptr<link>> links_;
  std::shared_ptr<executor> senders_ = make_thread_executor(sending_threads);
};

} // namespace

result<std::shared_ptr<transport>> make_nccl_transport(const transport_config& config) {
  if (!config.gpu)
    return fail(errc::invalid_argument, "the nccl transport needs a GPU as its device");
  if (config.require_tls)
    return fail(errc::no_capable_backend, "NCCL cannot encrypt, and tls was asked for");
  TOWPATH_TRY(channels, tcp::make_tcp_transport(config));
  return std::shared_ptr<transport>{std::make_shared<nccl_transport>(channels, config.gpu)};
}

backend nccl_backend() {
  return gpu_transport_backend("nccl", 20, make_nccl_transport, gpu::probe_for(gpu::library::nccl));
}

} // namespace towpath::nccl
