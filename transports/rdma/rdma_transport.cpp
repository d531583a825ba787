#include <towpath/transports/rdma/rdma_transport.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/core/os/thread_group.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/arena_ranges.hpp>
#include <towpath/transports/rdma/session.hpp>
#include <towpath/transports/tcp/tcp_transport.hpp>

#include <set>

namespace towpath::rdma {
namespace {

using stop_check = std::function<bool()>;

constexpr int arena_access =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;

/// Registered once and reused, for destinations that cannot be registered themselves.
struct bounce {
  mapping memory;
  registration keys;
};

class rdma_transport final : public transport,
                             public transport_events,
                             public std::enable_shared_from_this<rdma_transport> {
public:
  rdma_transport(std::shared_ptr<device> card, std::shared_ptr<transport> side,
                 std::shared_ptr<gpu::port> gpu)
      : card_(std::move(card)), side_(std::move(side)), gpu_(std::move(gpu)) {}

  status export_arena(std::shared_ptr<arena> memory) {
    TOWPATH_TRY(bytes, card_->cover(memory->bytes().data(), memory->bytes().size(), arena_access));
    TOWPATH_TRY(guards, card_->cover(memory->guards().data(), memory->guards().size(),
                                     IBV_ACCESS_REMOTE_READ));
    keys_ = {memory->shape(), reinterpret_cast<std::uintptr_t>(bytes->addr),
             reinterpret_cast<std::uintptr_t>(guards->addr), bytes->rkey, guards->rkey};
    exported_ = std::move(memory);
    arena_registrations_ = {bytes, guards};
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
    TOWPATH_TRY(pair, pair_of(channel));
    return pair->send(content);
  }

  result<transfer_report> transfer(channel_id channel, const transfer_request& request,
                                   const stop_check& stopped) override {
    const auto found = find(channel);
    TOWPATH_TRY(pair, pair_of(channel));
    const auto& remote = found->keys();
    const auto move = [&](transfer_direction direction, std::span<const remote_range> ranges,
                          std::span<std::byte> local) -> status {
      if (local.empty())
        return {};
      TOWPATH_TRY(keys, card_->cover(local.data(), local.size(), IBV_ACCESS_LOCAL_WRITE));
      std::vector<one_sided_piece> pieces;
      for (const auto& range : ranges) {
        const bool guards = range.part == arena_part::guards;
        pieces.push_back({local.data(), keys->lkey,
                          (guards ? remote.guards_address : remote.bytes_address) + range.offset,
                          guards ? remote.guards_key : remote.bytes_key, range.size});
        local = local.subspan(range.size);
      }
      return pair->move(direction, pieces, stopped);
    };
    return ranged_transfer(remote.shape, request, move, stopped);
  }

  result<exposure> expose(channel_id, const tensor_view& tensor) override {
    if (!tensor.is_contiguous())
      return fail(errc::not_implemented, "only a contiguous tensor is read in place");
    const auto keys = exported_ && exported_->offset_of(tensor)
                          ? arena_registrations_[0]
                          : cover(tensor, {0, tensor.bytes()}, IBV_ACCESS_REMOTE_READ);
    if (!keys)
      return error{errc::not_implemented, keys.error().message};
    return exposure{{(*keys)->rkey, reinterpret_cast<std::uintptr_t>(tensor.data), tensor.type,
                     tensor.shape, tensor.strides},
                    *keys};
  }

  status pull(channel_id channel, const pull_request& request, const stop_check& stopped) override {
    TOWPATH_TRY(pair, pair_of(channel));
    if (const auto keys = cover_destination(request))
      return read(*pair, request, start_of(request), *keys, request.range, stopped);
    TOWPATH_TRY(buffer, take_bounce());
    auto outcome = for_each_piece(request.range, 1, stopped, [&](byte_range piece) -> status {
      TOWPATH_CHECK(read(*pair, request, buffer.memory.data(), buffer.keys, piece, stopped));
      scatter(request.destination, buffer.memory.data(), piece, {request.kernels.cached, 1});
      return {};
    });
    const std::lock_guard lock{mutex_};
    bounces_.push_back(std::move(buffer));
    return outcome;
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
    const auto made =
        std::make_shared<session>(card_, *side_, channel, invited_.erase(channel) != 0, keys_);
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

  status pull_to_gpu(channel_id channel, const pull_request& request,
                     const stop_check& stopped) override {
    TOWPATH_TRY(pair, pair_of(channel));
    if (const auto keys = cover_destination(request))
      return read(*pair, request, start_of(request), *keys, request.range, stopped);
    return transport::pull_to_gpu(channel, request, stopped);
  }

private:
  static std::byte* start_of(const pull_request& request) {
    return static_cast<std::byte*>(request.destination.data) + request.range.begin;
  }

  static status read(queue_pair& pair, const pull_request& request, std::byte* into,
                     const registration& keys, byte_range range, const stop_check& stopped) {
    const std::array pieces{one_sided_piece{into, keys->lkey, request.source.address + range.begin,
                                            static_cast<std::uint32_t>(request.source.region),
                                            range.size()}};
    return pair.move(transfer_direction::read, pieces, stopped);
  }

  /// Part of a contiguous tensor.
  result<registration> cover(const tensor_view& tensor, byte_range range, int access) {
    if (gpu::holds(tensor) && !(gpu_ && gpu_->id() == tensor.device))
      return needs_staging();
    return card_->cover(static_cast<std::byte*>(tensor.data) + range.begin, range.size(), access,
                        gpu::holds(tensor) ? gpu_.get() : nullptr);
  }

  result<registration> cover_destination(const pull_request& request) {
    if (!request.destination.is_contiguous())
      return fail(errc::not_implemented, "only a contiguous tensor is written in place");
    return exported_ && exported_->offset_of(request.destination)
               ? arena_registrations_[0]
               : cover(request.destination, request.range, IBV_ACCESS_LOCAL_WRITE);
  }

  std::shared_ptr<session> find(channel_id channel) {
    const std::lock_guard lock{mutex_};
    const auto found = sessions_.find(channel);
    return found == sessions_.end() ? nullptr : found->second;
  }

  result<std::shared_ptr<queue_pair>> pair_of(channel_id channel) {
    const auto found = find(channel);
    return found ? found->pair() : closed_channel();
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

  result<bounce> take_bounce() {
    if (const std::lock_guard lock{mutex_}; !bounces_.empty()) {
      auto reused = std::move(bounces_.back());
      bounces_.pop_back();
      return reused;
    }
    TOWPATH_TRY(memory, mapping::anonymous(copy_piece_bytes));
    TOWPATH_TRY(keys, card_->cover(memory.data(), memory.size(), IBV_ACCESS_LOCAL_WRITE));
    return bounce{std::move(memory), keys};
  }

  std::shared_ptr<device> card_;
  std::shared_ptr<transport> side_;
  std::shared_ptr<gpu::port> gpu_;
  std::shared_ptr<arena> exported_;
  std::vector<registration> arena_registrations_;
  arena_keys keys_;
  std::atomic<bool> stopping_{false};
  std::mutex event_mutex_;
  std::shared_ptr<transport_events> events_;
  std::mutex mutex_;
  std::set<channel_id> invited_;
  std::map<channel_id, std::shared_ptr<session>> sessions_;
  std::map<channel_id, error> half_closed_;
  std::vector<bounce> bounces_;
  thread_group threads_;
};

} // namespace

result<std::shared_ptr<transport>> make_rdma_transport(const transport_config& config) {
  TOWPATH_TRY(card, device::open(config));
  auto side_config = config;
  side_config.exported = nullptr;
  // Endpoints and keys are control traffic, which is encrypted wherever there are credentials.
  side_config.require_tls = config.credentials.has_value();
  TOWPATH_TRY(side, tcp::make_tcp_transport(side_config));
  auto made = std::make_shared<rdma_transport>(std::move(card), std::move(side), config.gpu);
  if (config.exported)
    TOWPATH_CHECK(made->export_arena(config.exported));
  return made;
}

backend rdma_backend() {
  auto described = cpu_transport_backend("rdma", 50, make_rdma_transport);
  for (auto& [name, needs] : described.operations)
    needs.probe = [] {
      static const auto reason = [] {
        const auto card = device::open({});
        return card ? std::nullopt : std::optional{card.error().message};
      }();
      return reason;
    };
  return described;
}

} // namespace towpath::rdma
