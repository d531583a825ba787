#include <towpath/transports/rdma/rdma_transport.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/core/os/thread_group.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/arena.hpp>
#include <towpath/transports/rdma/record_transfer.hpp>
#include <towpath/transports/rdma/region_cache.hpp>
#include <towpath/transports/rdma/session.hpp>
#include <towpath/transports/rdma/tensor_pull.hpp>
#include <towpath/transports/tcp/tcp_transport.hpp>

#include <set>

namespace towpath::rdma {
namespace {

using stop_check = std::function<bool()>;

constexpr unsigned source_access = IBV_ACCESS_REMOTE_READ | relaxed_ordering;
constexpr unsigned destination_access = IBV_ACCESS_LOCAL_WRITE | relaxed_ordering;

// Each card pins a host tensor's pages anew, which takes longer than reading them. A second card is
// worth that only because the read then outlives either.
constexpr std::size_t cards_for_one_use = 2;

std::span<std::byte> bytes_of(const tensor_view& contiguous) {
  return {static_cast<std::byte*>(contiguous.data), contiguous.bytes()};
}

remote_place place_of(const region& keys) {
  return {gpu::address_of(keys.memory.data()), keys.remote_keys()};
}

class rdma_transport final : public transport,
                             public transport_events,
                             public std::enable_shared_from_this<rdma_transport> {
public:
  rdma_transport(card_list cards, std::shared_ptr<transport> side, std::shared_ptr<gpu::port> gpu)
      : cards_(std::move(cards)), side_(std::move(side)), gpu_(std::move(gpu)), regions_(cards_),
        rings_(cards_) {}

  status export_arena(std::shared_ptr<arena> memory) {
    TOWPATH_TRY(bytes,
                region::create(cards_, memory_of(*memory, arena_part::bytes),
                               source_access | destination_access | IBV_ACCESS_REMOTE_WRITE));
    TOWPATH_TRY(guards, region::create(cards_, memory_of(*memory, arena_part::guards),
                                       IBV_ACCESS_REMOTE_READ));
    exported_ = {memory->shape(), place_of(*bytes), place_of(*guards)};
    arena_ = std::move(memory);
    arena_bytes_ = bytes;
    arena_guards_ = guards;
    return {};
  }

  void start(std::shared_ptr<transport_events> events) override {
    events_ = std::move(events);
    side_->start(shared_from_this());
  }

  void stop() override {
    {
      const std::lock_guard lock{mutex_};
      stopping_ = true;
      for (const auto& [id, each] : sessions_)
        each->end(fail(errc::cancelled, "the transport has stopped"));
    }
    threads_.join();
    side_->stop();
    events_ = nullptr;
  }

  result<invitation> invite() override {
    const std::lock_guard lock{mutex_};
    TOWPATH_TRY(made, side_->invite());
    made.ticket.transport = "rdma";
    invited_.insert(made.channel);
    return made;
  }

  result<channel_id> dial(const channel_ticket& ticket) override { return side_->dial(ticket); }

  void close(channel_id channel, const error& reason) override {
    if (const auto found = find(channel))
      found->end(reason);
    else
      side_->close(channel, reason);
  }

  status send(channel_id channel, frame content) override {
    TOWPATH_TRY(open, find_open(channel));
    return open->link().send(content);
  }

  result<transfer_report> transfer(channel_id channel, const transfer_request& request,
                                   const stop_check& stopped) override {
    TOWPATH_TRY(open, find_open(channel));
    return transfer_records(open->link(), rings_, open->agreed().exported, request, stopped);
  }

  bool runs_stages() const override { return true; }

  result<exposure> expose(channel_id channel, const tensor_view& tensor) override {
    if (!tensor.is_contiguous())
      return fail(errc::not_implemented, "only a contiguous tensor is read in place");
    if (gpu::holds(tensor) && !is_on_our_gpu(tensor))
      return needs_staging();
    TOWPATH_TRY(open, find_open(channel));
    const auto cards = open->link().cards_in_use(cards_for_one_use);
    const auto keys = is_in_arena(tensor) ? arena_bytes_
                      : gpu::holds(tensor)
                          ? cover_on_gpu(tensor)
                          : regions_.of_host(bytes_of(tensor), source_access, cards);
    if (!keys)
      return error{errc::not_implemented, keys.error().message};
    remote_tensor remote{0, gpu::address_of(tensor.data), tensor.type, tensor.shape,
                         tensor.strides};
    write_keys(remote, **keys, open->agreed().version, cards);
    return exposure{std::move(remote), *keys};
  }

  bool exposes_slowly(const tensor_view& tensor) const override {
    if (!tensor.is_contiguous() || is_in_arena(tensor))
      return false;
    return !gpu::holds(tensor) ||
           (is_on_our_gpu(tensor) && !regions_.has(*gpu_, bytes_of(tensor), source_access));
  }

  status pull(channel_id channel, const pull_request& request, const stop_check& stopped) override {
    TOWPATH_TRY(open, find_open(channel));
    TOWPATH_TRY(source, read_keys(request.source, open->agreed().version));
    const auto keys = keys_for_destination(request);
    return keys ? pull_in_place(open->link(), *keys, source, request, stopped)
                : pull_through_ring(open->link(), rings_, source, request, stopped);
  }

  status pull_to_gpu(channel_id channel, const pull_request& request,
                     const stop_check& stopped) override {
    return pull(channel, request, stopped);
  }

  // The side channel's events.

  void on_opened(channel_id channel) override {
    if (const auto started = guarded([&] { return start_session(channel); }); !started) {
      note_warning("shortage", "threads", "refused an RDMA channel: " + started.error().message);
      side_->close(channel, started.error());
    }
  }

  status start_session(channel_id channel) {
    const std::lock_guard lock{mutex_};
    if (stopping_)
      return {};
    TOWPATH_TRY(waits, poller::create());
    const auto made = std::make_shared<session>(
        cards_, *side_, channel, std::move(waits),
        invited_.erase(channel) != 0 ? std::optional{exported_} : std::nullopt);
    threads_.start("towpath-rdma", [this, made, channel] {
      const auto reason = made->run(
          [&] { report([&](transport_events& events) { events.on_opened(channel); }); },
          [&](frame content) {
            report([&](transport_events& events) { events.on_frame(channel, std::move(content)); });
          });
      side_->close(channel, reason);
      settle(channel, reason, true);
    });
    sessions_.emplace(channel, made);
    return {};
  }

  void on_frame(channel_id channel, frame content) override {
    if (const auto found = find(channel))
      found->on_side_frame(content);
  }

  void on_closed(channel_id channel, const error& reason) override {
    if (const auto found = find(channel))
      found->on_side_closed(reason);
    settle(channel, reason, false);
  }

private:
  bool is_in_arena(const tensor_view& tensor) const {
    return arena_ && !gpu::holds(tensor) && arena_->offset_of(tensor);
  }

  bool is_on_our_gpu(const tensor_view& tensor) const {
    return gpu_ && gpu_->id() == tensor.device;
  }

  result<std::shared_ptr<region>> cover_on_gpu(const tensor_view& source) {
    if (auto kept = regions_.of_allocation(gpu_, bytes_of(source), source_access))
      return kept;
    // It lies in several allocations, or the window through which cards reach the GPU has no room
    // for all of its one.
    return region::create(cards_, bytes_of(source), source_access, &gpu_->hardware());
  }

  /// Null for one that is better reached through a ring.
  std::shared_ptr<region> keys_for_destination(const pull_request& request) {
    const auto& into = request.destination;
    if (!into.is_contiguous())
      return nullptr;
    if (!gpu::holds(into))
      return is_in_arena(into) ? arena_bytes_ : nullptr;
    if (!rings_.may_reach(*request.gpu.way))
      return nullptr;
    const auto keys = regions_.of_allocation(request.gpu.way, bytes_of(into), destination_access);
    return keys ? *keys : nullptr;
  }

  std::shared_ptr<session> find(channel_id channel) {
    const std::lock_guard lock{mutex_};
    const auto found = sessions_.find(channel);
    return found == sessions_.end() ? nullptr : found->second;
  }

  result<std::shared_ptr<session>> find_open(channel_id channel) {
    auto found = find(channel);
    if (!found || !found->is_open())
      return closed_channel();
    return found;
  }

  /// A channel closes when both its session and its side channel have, with the session's reason.
  void settle(channel_id channel, error reason, bool from_session) {
    std::unique_lock lock{mutex_};
    invited_.erase(channel);
    if (sessions_.contains(channel)) {
      const auto [earlier, first] = half_closed_.emplace(channel, reason);
      if (first)
        return;
      if (!from_session)
        reason = earlier->second;
      half_closed_.erase(earlier);
      sessions_.erase(channel);
    }
    lock.unlock();
    report([&](transport_events& events) { events.on_closed(channel, reason); });
  }

  template <class Event>
  void report(Event event) {
    const std::lock_guard lock{event_mutex_};
    if (!stopping_)
      event(*events_);
  }

  card_list cards_;
  std::shared_ptr<transport> side_;
  std::shared_ptr<gpu::port> gpu_;
  std::shared_ptr<arena> arena_;
  std::shared_ptr<region> arena_bytes_;
  std::shared_ptr<region> arena_guards_;
  remote_arena exported_;
  mutable region_cache regions_;
  ring_pool rings_;
  std::atomic<bool> stopping_{false};
  std::mutex event_mutex_;
  std::shared_ptr<transport_events> events_;
  std::mutex mutex_;
  std::set<channel_id> invited_;
  std::map<channel_id, std::shared_ptr<session>> sessions_;
  std::map<channel_id, error> half_closed_;
  thread_group threads_;
};

} // namespace

result<std::shared_ptr<transport>> make_rdma_transport(const transport_config& config) {
  auto settings = config.rdma;
  settings.device = config.rdma_device.empty() ? settings.device : config.rdma_device;
  settings.port = config.rdma_port == 0 ? settings.port : config.rdma_port;
  settings.gid_index = config.rdma_gid_index < 0 ? settings.gid_index : config.rdma_gid_index;
  TOWPATH_TRY(cards, open_cards(settings, config.gpu ? &config.gpu->hardware() : nullptr));
  return make_transport_on(std::move(cards), config);
}

result<std::shared_ptr<transport>> make_transport_on(card_list cards,
                                                     const transport_config& config) {
  auto side_config = config;
  side_config.exported = nullptr;
  // Endpoints and keys are control traffic, which is encrypted wherever there are credentials.
  side_config.require_tls = config.credentials.has_value();
  TOWPATH_TRY(side, tcp::make_tcp_transport(side_config));
  auto made = std::make_shared<rdma_transport>(std::move(cards), std::move(side), config.gpu);
  if (config.exported)
    TOWPATH_CHECK(made->export_arena(config.exported));
  return made;
}

backend rdma_backend() {
  auto described = cpu_transport_backend("rdma", 50, make_rdma_transport);
  for (auto& [name, needs] : described.operations)
    needs.probe = [] {
      static const auto reason = [] {
        const auto usable = check_for_cards();
        return usable ? std::nullopt : std::optional{usable.error().message};
      }();
      return reason;
    };
  return described;
}

} // namespace towpath::rdma
