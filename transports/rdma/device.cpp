#include <towpath/transports/rdma/device.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>
#include <bit>
#include <tuple>

namespace towpath::rdma {
namespace {

constexpr int max_gids = 256;

gid address_in(const ibv_gid_entry& entry) {
  return std::bit_cast<gid>(entry.gid.raw);
}

bool is_link_local(const gid& address) {
  return is_ipv4(address) ? address[12] == 169 && address[13] == 254
                          : address[0] == 0xfe && (address[1] & 0xc0U) == 0x80;
}

/// RoCE v2 crosses routers, and a link-local address does not. IPv4 is the likeliest to be set up
/// on both sides. On InfiniBand, all entries tie and the first is taken.
auto merit_of(const ibv_gid_entry& entry, const gid* peer) {
  const auto address = address_in(entry);
  const bool roce = entry.gid_type != IBV_GID_TYPE_IB;
  return std::tuple{entry.gid_type != IBV_GID_TYPE_ROCE_V1,
                    roce && peer != nullptr && is_ipv4(*peer) == is_ipv4(address) &&
                        is_link_local(*peer) == is_link_local(address),
                    roce && !is_link_local(address), is_ipv4(address)};
}

} // namespace

bool is_ipv4(const gid& address) {
  constexpr std::array<std::uint8_t, 12> mapped{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  return std::equal(mapped.begin(), mapped.end(), address.begin());
}

double route::gigabits() const {
  // Each of the two fields has one bit set, whose place stands for a value.
  constexpr std::array<double, 9> lanes{1, 4, 8, 12, 2};
  constexpr std::array<double, 9> lane_rates{2.5, 5, 10, 10, 14, 25, 50, 100};
  return lanes[std::countr_zero(facts.active_width)] *
         lane_rates[std::countr_zero(facts.active_speed)];
}

result<std::shared_ptr<device>> device::open(const verbs& api, ibv_device& listed,
                                             const rdma_settings& settings) {
  if (listed.transport_type == IBV_TRANSPORT_IWARP)
    return fail(errc::no_capable_backend, "it speaks iWARP, and neither InfiniBand nor RoCE");
  auto made = std::make_shared<device>();
  made->api = &api;
  made->name = api.get_device_name(&listed);
  made->folder = static_cast<const char*>(listed.ibdev_path);
  made->settings = settings;
  made->context = owned(api.open_device(&listed), api.close_device);
  if (made->context)
    made->domain = owned(api.alloc_pd(made->context.get()), api.dealloc_pd);
  if (!made->domain || api.query_device(made->context.get(), &made->limits) != 0)
    return fail_errno(errc::io, "cannot open it");
  TOWPATH_CHECK(made->check_reliable_connections());
  return made;
}

/// No attribute says whether a card has them, so this makes one.
status device::check_reliable_connections() const {
  const auto queue = owned(api->create_cq(context.get(), 2, nullptr, nullptr, 0), api->destroy_cq);
  if (!queue)
    return fail_errno(errc::io, "cannot create a completion queue; see ulimit -l");
  ibv_qp_init_attr wanted{.send_cq = queue.get(),
                          .recv_cq = queue.get(),
                          .cap = {1, 1, 1, 1, 0},
                          .qp_type = IBV_QPT_RC};
  if (const auto pair = owned(api->create_qp(domain.get(), &wanted), api->destroy_qp))
    return {};
  if (errno == EOPNOTSUPP || errno == EINVAL)
    return fail(errc::no_capable_backend,
                "it has no reliable connections; on AWS EFA, use the relay type nixl");
  return fail_errno(errc::io, "cannot create a queue pair");
}

result<route> device::find_route(const gid* peer) const {
  for (int number = 1; number <= limits.phys_port_cnt; ++number) {
    route found{static_cast<std::uint8_t>(number)};
    if ((settings.port != 0 && settings.port != number) ||
        api->query_port(context.get(), found.port, &found.facts) != 0 ||
        found.facts.state != IBV_PORT_ACTIVE)
      continue;
    if (settings.pkey_index != 0 && settings.pkey_index >= found.facts.pkey_tbl_len)
      return fail(errc::invalid_argument, "port {} has no partition key {}", number,
                  settings.pkey_index);
    TOWPATH_CHECK(choose_gid(found, peer));
    const std::lock_guard lock{mutex_};
    address_ = peer == nullptr ? found.address : address_;
    return found;
  }
  return settings.port == 0 ? fail(errc::unreachable, "no port is active")
                            : fail(errc::unreachable, "port {} is not active", settings.port);
}

status device::choose_gid(route& into, const gid* peer) const {
  const auto wanted = settings.gid_index;
  std::optional<ibv_gid_entry> best;
  for (int index = 0; index < std::min(into.facts.gid_tbl_len, max_gids); ++index)
    if (ibv_gid_entry entry{};
        (wanted < 0 || wanted == index) &&
        api->query_gid_ex(context.get(), into.port, index, &entry, 0, sizeof entry) == 0 &&
        (!best || merit_of(entry, peer) > merit_of(*best, peer)))
      best = entry;
  if (!best)
    return fail(errc::unreachable, "port {} has no GID{}", into.port,
                wanted < 0 ? "" : fmt::format(" {}", wanted));
  into.address = address_in(*best);
  into.gid_index = static_cast<std::uint8_t>(best->gid_index);
  return {};
}

gid device::address() const {
  const std::lock_guard lock{mutex_};
  return address_;
}

result<registration> device::register_memory(std::span<std::byte> memory, unsigned access,
                                             const gpu::dma_buffer* exported) const {
  const auto start = gpu::address_of(memory.data());
  ibv_mr* made = nullptr;
  if (exported != nullptr)
    made = api->reg_dmabuf_mr(domain.get(), exported->offset, memory.size(), start,
                              exported->file.get(), static_cast<int>(access));
  // For a GPU's memory, this needs the nvidia-peermem module.
  if (made == nullptr)
    made = api->reg_mr_iova2(domain.get(), memory.data(), memory.size(), start, access);
  if (made == nullptr)
    return fail_errno(errc::out_of_memory, "cannot register {} with {}", format_size(memory.size()),
                      name);
  return registration{made,
                      [self = shared_from_this()](ibv_mr* ended) { self->api->dereg_mr(ended); }};
}

} // namespace towpath::rdma
