#include <towpath/transports/mover_transport.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/core/version.hpp>
#include <towpath/transports/arena.hpp>
#include <towpath/transports/forwarding_transport.hpp>
#include <towpath/transports/mover_reads.hpp>
#include <towpath/transports/tcp/tcp_transport.hpp>

#include <algorithm>
#include <future>

namespace towpath {
namespace {

// How long stopping waits for the mover to close. Reads from a sender that hangs take longer.
constexpr auto close_timeout = std::chrono::seconds{2};

// Reading the padding between two tensors costs less than a second read.
constexpr std::uint64_t max_gap_bytes = 4096;

/// What a receiver needs in order to read a sender's arena. It travels in the ticket, and so only
/// to holders of the credentials.
struct arena_access {
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  std::string description;
};

/// Bytes of a tensor that a pull is to read.
struct part {
  /// In the sender's arena: the tensor's first byte, and the bytes that are wanted.
  std::uint64_t origin = 0;
  byte_range place;
  const tensor_view* destination = nullptr;
};

result<std::vector<part>> parts_of(const pull_request& request, std::uint64_t arena_bytes) {
  std::vector<part> parts;
  const auto add = [&](std::uint64_t origin, const tensor_view& into, byte_range range) -> status {
    if (origin > arena_bytes || range.end > arena_bytes - origin)
      return fail(errc::protocol, "a tensor lies outside the peer's arena");
    if (range.size() != 0)
      parts.push_back({origin, {origin + range.begin, origin + range.end}, &into});
    return {};
  };
  TOWPATH_CHECK(add(request.source.address, request.destination, request.range));
  for (const auto& [source, into] : request.further)
    TOWPATH_CHECK(add(source.address, into, {0, into.bytes()}));
  return parts;
}

/// The first parts, as far as one read can cover them without its pieces splitting an element.
std::span<const part> leading_run(std::span<const part> parts) {
  const auto breaks_run = [start = parts.front().place.begin](const part& last, const part& next) {
    return next.place.begin < last.place.end || next.place.begin - last.place.end > max_gap_bytes ||
           (next.place.begin - start) % size_of(next.destination->type) != 0;
  };
  const auto last = std::ranges::adjacent_find(parts, breaks_run);
  return last == parts.end() ? parts : parts.first(last - parts.begin() + 1);
}

/// Copies a piece, which was read from `offset` in the arena, into the parts that it overlaps.
void unpack(std::span<const part> run, std::uint64_t offset, std::span<const std::byte> piece,
            const copy_plan& plan) {
  for (const auto& each : run) {
    const auto begin = std::max(offset, each.place.begin);
    const auto end = std::min(offset + piece.size(), each.place.end);
    if (begin < end)
      scatter(*each.destination, &piece[begin - offset], {begin - each.origin, end - each.origin},
              plan);
  }
}

class mover_transport final : public forwarding_transport,
                              public transport_events,
                              public std::enable_shared_from_this<mover_transport> {
public:
  mover_transport(const std::string& name, std::shared_ptr<transport> channels,
                  std::shared_ptr<arena> exported, arena_access own,
                  std::shared_ptr<mover_reads> reads)
      : forwarding_transport(name, std::move(channels)), name_(name),
        exported_(std::move(exported)), own_(std::move(own)), reads_(std::move(reads)) {}

  ~mover_transport() override { close_mover(); }

  void start(std::shared_ptr<transport_events> events) override {
    events_ = std::move(events);
    inner().start(shared_from_this());
  }

  void stop() override {
    inner().stop();
    events_ = nullptr;
    close_mover();
  }

  result<invitation> invite() override {
    TOWPATH_TRY(made, forwarding_transport::invite());
    wire_writer write;
    write(mover_version, made.ticket.address, own_.address, own_.size, own_.description);
    const auto bytes = write.take();
    made.ticket.address.assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    return made;
  }

  result<channel_id> dial(const channel_ticket& ticket) override {
    wire_reader read{std::as_bytes(std::span{ticket.address})};
    TOWPATH_CHECK(read_version(name_, read, mover_version));
    auto plain = ticket;
    arena_access peer;
    read(plain.address, peer.address, peer.size, peer.description);
    if (!read.complete())
      return fail(errc::protocol, "the sender's ticket for {} is malformed", name_);
    const std::lock_guard lock{mutex_};
    if (!reads_)
      return fail(errc::cancelled, "the transport has stopped");
    TOWPATH_TRY(channel, inner().dial(plain));
    reads_->add_peer(peer.description);
    peers_.emplace(channel, std::make_shared<const arena_access>(std::move(peer)));
    return channel;
  }

  result<exposure> expose(channel_id, const tensor_view& tensor) override {
    if (gpu::holds(tensor))
      return needs_staging();
    const auto offset = exported_->offset_of(tensor);
    if (!offset || !tensor.is_contiguous())
      return fail(errc::not_implemented, "{} reads only contiguous tensors in the pool", name_);
    // Any key keeps a pull from going to tcp.
    return exposure{{0, *offset, tensor.type, tensor.shape, tensor.strides, {std::byte{1}}}};
  }

  bool batches_pulls() const override { return true; }

private:
  status pull_from_gpu(channel_id channel, const pull_request& request,
                       const std::function<bool()>& stopped) override {
    // This pulls each piece into the CPU's memory, and so comes back here.
    if (gpu::holds(request.destination))
      return transport::pull_to_gpu(channel, request, stopped); // NOLINT(*-parent-virtual-call)
    std::unique_lock lock{mutex_};
    const auto found = peers_.find(channel);
    if (found == peers_.end())
      return closed_channel();
    const auto peer = found->second;
    const auto reads = reads_;
    lock.unlock();
    TOWPATH_TRY(parts, parts_of(request, peer->size));
    for (std::span<const part> rest{parts}; !rest.empty();) {
      const auto run = leading_run(rest);
      rest = rest.subspan(run.size());
      const auto start = run.front().place.begin;
      const auto size = run.back().place.end - start;
      const auto plan = plan_copy(request.kernels, size, {.threads = 1});
      const auto outcome = reads->read(
          peer->description, peer->address + start, size,
          [&](std::uint64_t done, std::span<const std::byte> piece) {
            unpack(run, start + done, piece, plan);
          },
          stopped);
      if (!outcome && outcome.error().code != errc::cancelled)
        return fail(errc::peer_lost, "{} could not read from the sender: {}", name_,
                    outcome.error().message);
      TOWPATH_CHECK(outcome);
    }
    return {};
  }

  void on_opened(channel_id channel) override { events_->on_opened(channel); }

  void on_frame(channel_id channel, frame content) override {
    events_->on_frame(channel, std::move(content));
  }

  void on_closed(channel_id channel, const error& reason) override {
    std::unique_lock lock{mutex_};
    if (const auto peer = peers_.extract(channel))
      reads_->remove_peer(peer.mapped()->description);
    lock.unlock();
    events_->on_closed(channel, reason);
  }

  /// The mover closes on a thread of its own, which is left behind if a read hangs.
  void close_mover() {
    std::unique_lock lock{mutex_};
    peers_.clear();
    auto reads = std::exchange(reads_, nullptr);
    lock.unlock();
    if (!reads)
      return;
    std::packaged_task<void()> close{
        [reads = std::move(reads), pool = exported_] { reads->close(); }};
    const auto closed = close.get_future();
    closer_.run([job = std::make_shared<decltype(close)>(std::move(close))] { (*job)(); });
    if (closed.wait_for(close_timeout) == std::future_status::ready)
      return closer_.finish();
    log(log_level::warning,
        "{} keeps its memory until its reads from a sender that hangs have ended", name_);
    closer_.detach();
  }

  std::string name_;
  reserved_thread closer_{"towpath-close"};
  std::shared_ptr<arena> exported_;
  arena_access own_;
  std::shared_ptr<transport_events> events_;
  std::mutex mutex_;
  std::shared_ptr<mover_reads> reads_;
  /// The senders that we have dialed.
  std::map<channel_id, std::shared_ptr<const arena_access>> peers_;
};

} // namespace

result<std::shared_ptr<transport>>
make_mover_transport(const std::string& name, std::unique_ptr<byte_mover> mover,
                     const transport_config& config,
                     std::shared_ptr<std::atomic<std::uint64_t>> quarantined) {
  if (!config.exported)
    return fail(errc::invalid_argument, "the {} transport serves only relays", name);
  if (config.require_tls)
    log(log_level::warning, "{} cannot encrypt, so tls covers only the relay's frames", name);
  TOWPATH_TRY(channels, tcp::make_tcp_transport(config));
  TOWPATH_TRY(memory, mapping::anonymous(mover_reads::buffers * mover_reads::buffer_bytes));
  const std::span buffers{memory.data(), memory.size()};
  const std::span pool{config.exported->bytes().data(), config.exported->bytes().size()};
  auto& library = *mover;
  // From here on, a failure destroys the mover before the buffers.
  auto reads =
      std::make_shared<mover_reads>(std::move(memory), std::move(mover), std::move(quarantined));
  TOWPATH_CHECK(library.register_memory(buffers));
  TOWPATH_CHECK(library.register_memory(pool));
  TOWPATH_TRY(description, library.describe());
  arena_access own{reinterpret_cast<std::uintptr_t>(pool.data()), pool.size(), description};
  return std::shared_ptr<transport>{std::make_shared<mover_transport>(
      name, channels, config.exported, std::move(own), std::move(reads))};
}

} // namespace towpath
