#include <towpath/relay/environment.hpp>

#include <towpath/control/control_endpoint.hpp>
#include <towpath/control/control_port.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/random.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/relay/protocol.hpp>

#include <sodium.h>

#include <array>

#include <sys/mman.h>

namespace towpath::detail::relay {
namespace {

// A put whose slot an earlier one still has goes by frames.
constexpr std::size_t slot_count = 128;

/// A keyed hash of the put's number is as hard to guess as a random one, and needs no system call.
std::function<std::uint64_t(std::uint64_t)> secret_source() {
  std::array<unsigned char, crypto_shorthash_KEYBYTES> key{};
  ensure_sodium();
  ::crypto_shorthash_keygen(key.data());
  return [key](std::uint64_t put) {
    std::array<unsigned char, crypto_shorthash_BYTES> hash{};
    ::crypto_shorthash(hash.data(), reinterpret_cast<const unsigned char*>(&put), sizeof put,
                       key.data());
    return std::bit_cast<std::uint64_t>(hash);
  };
}

result<host_port> advertised(const relay_options& options, const host_port& bound) {
  if (options.advertise.empty() && bound.is_wildcard())
    return fail(errc::invalid_argument, "a relay that listens on all interfaces needs `advertise`");
  return options.advertise.empty() ? bound : parse_advertised(options.advertise, bound.port);
}

status add_paths(environment& world, const std::vector<path_choice>& choices,
                 transport_config config) {
  const auto first_port = config.listen_port;
  for (const auto& [name, required, make] : choices) {
    // Beside tcp, or a library's relay that uses its channels, only these two listen on the
    // network.
    const auto offset = name == "rdma" ? 1 : name == "nccl" ? 2 : 0;
    config.listen_port = first_port == 0 ? 0 : static_cast<std::uint16_t>(first_port + offset);
    auto carrier = make ? make(config) : make_transport(name, config);
    if (carrier) {
      world.paths.push_back({name, std::move(*carrier)});
      continue;
    }
    if (required)
      return carrier.error();
    const auto& reason = world.paths_left_out.emplace_back(about(name, carrier.error()).message);
    // A machine that lacks the hardware needs no warning, unless that was named.
    if (carrier.error().code != errc::no_capable_backend ||
        (name == "rdma" && !(config.rdma_device.empty() && config.rdma.device.empty())))
      note_warning("transport_left_out", name, "a relay does without " + reason);
  }
  if (world.paths.empty())
    return fail(errc::no_capable_backend, "no transport can start ({})",
                join(world.paths_left_out, "; "));
  return {};
}

} // namespace

result<std::uint64_t> pool_bytes(const relay_options& options) {
  const auto bytes = options.credits * options.slot_size_mb * mib;
  if (!(bytes >= 1 && bytes < 0x1p53))
    return fail(errc::invalid_argument,
                "credits ({}) and slot_size_mb ({}) must both be positive, and finite",
                options.credits, options.slot_size_mb);
  return round_up(static_cast<std::uint64_t>(bytes), pool_alignment);
}

result<environment> open_environment(const relay_options& options,
                                     const std::vector<path_choice>& choices) {
  if (options.world_size != 0 && options.rank >= options.world_size)
    return fail(errc::invalid_argument, "rank {} is not in a world of {}", options.rank,
                options.world_size);
  if (options.data_port > UINT16_MAX - 2)
    return fail(errc::invalid_argument, "data_port is {}; as the first of three, it is at most {}",
                options.data_port, UINT16_MAX - 2);
  TOWPATH_CHECK(options.rdma.validate());
  TOWPATH_TRY(size, pool_bytes(options));
  environment world{.slot_count = slot_count,
                    .tail_bytes = brief_pull_bytes / 2,
                    .max_direct_get_bytes = brief_pull_bytes,
                    .make_executor = make_thread_executor,
                    .new_secret = secret_source(),
                    .delivery = event_delivery::inline_on_poller,
                    .rank = options.rank,
                    .world_size = options.world_size,
                    .checks_pages = true};
  if (options.device.kind != device_kind::cpu) {
    TOWPATH_TRY(opened, gpu::open(options.device));
    world.gpu = opened;
  }
  TOWPATH_TRY(listen, parse_address(options.listen));
  TOWPATH_TRY(files, credentials::locate(options.credentials));
  TOWPATH_CHECK(files.create_if_missing());
  TOWPATH_TRY(context, tls_context::load(files));
  TOWPATH_TRY(port, control_port::open(listen, context));
  TOWPATH_TRY(address, advertised(options, port->address()));
  TOWPATH_TRY(memory, arena::create(size + world.bytes_after_pool(), 1, new_incarnation()));
  // Tensors from `allocate` lie here, and a forked child that touched one would otherwise crash.
  ::madvise(memory->bytes().data(), memory->bytes().size(), MADV_DOFORK);
  // The pinning goes on in the background, so that the first put need not be copied twice.
  if (world.gpu)
    memory->pin(*world.gpu, 0);
  TOWPATH_CHECK(add_paths(world, choices,
                          {.listen = true,
                           .exported = memory,
                           .socket_path = options.socket,
                           .read_peer_memory = options.read_peer_memory,
                           .listen_host = port->address().host,
                           .advertise_host = address.host,
                           .credentials = context,
                           .require_tls = options.tls,
                           .rdma_device = options.rdma_device,
                           .rdma_port = options.rdma_port,
                           .rdma_gid_index = options.rdma_gid_index,
                           .gpu = world.gpu,
                           .settings = options.extra,
                           .listen_port = static_cast<std::uint16_t>(options.data_port),
                           .rdma = options.rdma}));
  world.memory = memory;
  world.address = address.to_string();
  world.control = make_control_client({files.folder, context});
  world.serve = [open = std::shared_ptr{std::move(port)}](control::handler handler) {
    open->serve([endpoint = std::make_shared<control_endpoint>(std::move(handler))](
                    secure_connection connection) { endpoint->accept(std::move(connection)); });
    return open;
  };
  return world;
}

} // namespace towpath::detail::relay
