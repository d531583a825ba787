#pragma once

#include <towpath/core/backend_registry.hpp>
#include <towpath/core/rdma_settings.hpp>
#include <towpath/core/time.hpp>
#include <towpath/messages/frame.hpp>
#include <towpath/messages/pull.hpp>
#include <towpath/messages/transfer_report.hpp>
#include <towpath/transports/net/tls_context.hpp>

#include <functional>
#include <memory>

// The interface of a data path, for those outside the tree too. docs/transports.md is its manual.
namespace towpath {

class arena;
class executor;
struct transfer_request;

/// Receives a transport's events, one at a time. Handlers may call the transport, and never block.
class transport_events {
public:
  virtual ~transport_events() = default;
  virtual void on_opened(channel_id channel) = 0;
  virtual void on_frame(channel_id channel, frame content) = 0;

  /// The last event of every channel, opened or not. On the inviting side it comes only once the
  /// peer can no longer touch the arena. `peer_lost` means that the peer has gone,
  /// `unreachable` that this path to it is dead, and `io` that a new channel may work.
  virtual void on_closed(channel_id channel, const error& reason) = 0;
};

struct transport_config {
  /// Whether peers can be invited.
  bool listen = false;
  /// What invited peers may transfer to and from. May be null.
  std::shared_ptr<arena> exported;
  std::size_t max_peers = 256;
  /// For shm: where to listen, and who may connect. Empty means an abstract socket.
  std::string socket_path;
  unsigned socket_mode = 0600;
  /// For shm: whether to read a peer's ordinary memory, where the kernel allows it.
  bool read_peer_memory = true;
  /// For tcp and rdma: where to listen, and the name that tickets give.
  std::string listen_host = "127.0.0.1";
  std::string advertise_host;
  /// With these, tcp can use TLS. With `require_tls`, it uses nothing else.
  std::optional<tls_context> credentials;
  bool require_tls = false;
  /// Where one of these is set, it replaces the same member of `rdma`.
  std::string rdma_device;
  int rdma_port = 0;
  int rdma_gid_index = -1;
  /// The GPU whose memory cuda, nccl and rdma move without staging. May be null.
  std::shared_ptr<gpu::port> gpu;
  /// For transports from outside the tree: a relay's `extra`, or a node's `transport_settings`.
  /// All transports get the same ones, so each ignores the keys that it does not know.
  std::map<std::string, std::string> settings;
  /// The TCP port to listen on, for tcp and for rdma's side channel. Zero picks a free one.
  std::uint16_t listen_port = 0;
  rdma_settings rdma{};
};

struct invitation {
  channel_id channel{};
  channel_ticket ticket;
};

/// A tensor that the peer may pull until `hold` is dropped, which waits for what is reading it.
struct exposure {
  remote_tensor remote;
  std::shared_ptr<void> hold;
};

/// A peer's tensor in our own address space, for as long as `hold` lives.
struct mapped_tensor {
  tensor_view view;
  std::shared_ptr<void> hold;
};

/// Called once, on any thread, when a transfer or pull touches no memory any more.
using transfer_callback = std::function<void(result<transfer_report>)>;

/// One data path, with its two primitives: ordered frames, and one-sided transfers. Thread-safe,
/// and free of CAF. One object serves many channels, and a peer that hangs must delay no other.
class transport {
public:
  virtual ~transport() = default;

  /// Called once, first.
  virtual void start(std::shared_ptr<transport_events> events) = 0;

  /// Drops all channels, with no events for them. None arrive after this returns.
  virtual void stop() = 0;

  /// Makes a channel that opens when a peer dials the ticket.
  virtual result<invitation> invite() = 0;

  /// Starts to open a channel, without blocking.
  virtual result<channel_id> dial(const channel_ticket& ticket) = 0;

  virtual void close(channel_id channel, const error& reason) = 0;

  /// Queues a frame. Only a request is refused for overload.
  virtual status send(channel_id channel, frame content) = 0;

  // The rest is optional. The KV cache needs `transfer`, and a relay needs `expose` and `pull`.

  /// Moves bytes to or from the arena of the peer that invited us. Blocks until no memory is
  /// touched any more, and gives up soon after `stopped`, which may be empty, says so.
  virtual result<transfer_report> transfer(channel_id channel, const transfer_request& request,
                                           const std::function<bool()>& stopped);

  /// Lets an invited peer pull a tensor that has elements. A contiguous one in the exported arena
  /// always works; `not_implemented` asks the caller to copy the tensor there.
  virtual result<exposure> expose(channel_id channel, const tensor_view& tensor);

  /// Blocks like `transfer`. `not_implemented` means that only the peer's arena can be read.
  virtual status pull(channel_id channel, const pull_request& request,
                      const std::function<bool()>& stopped);

  /// The same into a tensor on a GPU. Unless a transport knows better, it pulls one piece into
  /// pinned memory while the GPU fetches the one before.
  virtual status pull_to_gpu(channel_id channel, const pull_request& request,
                             const std::function<bool()>& stopped);

  /// Whether the next two return at once. Actors then use them in place of the blocking calls, but
  /// for a source that has a key, and no thread waits for a peer.
  virtual bool is_asynchronous() const { return false; }

  /// `transfer`, and a pull to any device. `request` and `stopped` live until `done` is called,
  /// which may be before these return.
  virtual void start_transfer(channel_id channel, const transfer_request& request,
                              const std::function<bool()>& stopped, const transfer_callback& done);
  virtual void start_pull(channel_id channel, const pull_request& request,
                          const std::function<bool()>& stopped, const transfer_callback& done);

  /// Whether `pull` also reads a request's `further` tensors, which pays where each pull is costly.
  virtual bool batches_pulls() const { return false; }

  /// Whether `transfer` copies to and from the arena itself, and so runs a GPU's stages too.
  virtual bool maps_arenas() const { return false; }

  /// A view of a tensor in the peer's arena, with no copy.
  virtual result<mapped_tensor> map(channel_id /*channel*/, const remote_tensor& /*tensor*/) {
    return error{errc::not_implemented, "only shared memory can lend a view"};
  }

  /// Delivers events on the calling thread for a moment, or until `done`, which saves a waiting
  /// caller two wake-ups.
  virtual void poll_briefly(const std::function<bool()>& /*done*/) {}

  /// Whether `expose` may take milliseconds for this tensor, and so may the release of its hold.
  virtual bool exposes_slowly(const tensor_view& /*tensor*/) const { return false; }

  /// Whether `transfer` runs a request's stages itself, and need not be called for each.
  virtual bool runs_stages() const { return false; }

  /// Internal. The arena of the peer that invited us, if it is in our address space. The peer sees
  /// the channel close only after this has been dropped. What one such transport exposes, every
  /// other one can pull, on any channel.
  virtual std::shared_ptr<const arena> peer_arena(channel_id /*channel*/) { return nullptr; }
};

/// What a backend of the kind "transport" holds.
using transport_factory =
    std::function<result<std::shared_ptr<transport>>(const transport_config&)>;

/// Offers a transport to the nodes, clients and relays that this process starts from now on. Those
/// that do not ask for one by name try the highest priority first; shm has 100, and tcp 10.
status register_transport(std::string name, transport_factory make, int priority = 0);

/// Makes the transport that the registry selects. `name` may be empty.
result<std::shared_ptr<transport>> make_transport(const std::string& name,
                                                  const transport_config& config);

// The rest of this file is internal.

/// Describes a transport that serves nodes and relays, and stages what is on a GPU.
backend cpu_transport_backend(std::string name, int priority, transport_factory make);

/// Describes one that only a relay with a GPU uses.
backend gpu_transport_backend(std::string name, int priority, transport_factory make,
                              std::function<std::optional<std::string>()> probe);

/// What `expose` says of a tensor on a GPU that it cannot read.
error needs_staging();

/// Runs a transfer unless its gate was stopped first. Stops at `deadline`, by the real clock.
result<transfer_report> run_transfer(transport& path, channel_id channel, transfer_request& request,
                                     time_point deadline = never);
result<transfer_report> run_transfer(transport& path, channel_id channel, pull_request& request);

/// The same for a request that has a `local_work`.
result<transfer_report> run_local_copy(transfer_request& request, time_point deadline);

/// `run_transfer` that returns at once. Whatever has to block runs on `blocking`: all of it unless
/// the transport is asynchronous, and else only the wait for the caller's GPU stream. `done` may be
/// called before this returns, so the caller must hold no lock that `done` takes.
void post_transfer(const std::shared_ptr<transport>& path, channel_id channel,
                   std::shared_ptr<transfer_request> request, executor& blocking,
                   transfer_callback done, time_point deadline = never);
void post_transfer(const std::shared_ptr<transport>& path, channel_id channel,
                   std::shared_ptr<pull_request> request, executor& blocking,
                   transfer_callback done);

} // namespace towpath
