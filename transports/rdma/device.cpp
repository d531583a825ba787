#include <towpath/transports/rdma/device.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>

#include <netinet/in.h>

namespace towpath::rdma {
namespace {

/// RoCE v2 routes, and an IPv4 address is the likeliest to be set up on both sides.
int merit_of(const ibv_gid_entry& entry) {
  const bool ipv4 = IN6_IS_ADDR_V4MAPPED(reinterpret_cast<const in6_addr*>(entry.gid.raw));
  return (entry.gid_type == IBV_GID_TYPE_ROCE_V1 ? 0 : 2) + (ipv4 ? 1 : 0);
}

} // namespace

result<std::shared_ptr<device>> device::open(const transport_config& config) {
  TOWPATH_TRY(api, load_table<verbs>());
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list{api->get_device_list(&count),
                                                                  api->free_device_list};
  std::vector<std::string> reasons;
  for (auto* card : std::span{list.get(), list ? static_cast<std::size_t>(count) : 0}) {
    auto made = std::make_shared<device>();
    made->api = api;
    made->name = api->get_device_name(card);
    status usable = fail(errc::not_found, "it is not {}", quote(config.rdma_device));
    if (config.rdma_device.empty() || config.rdma_device == made->name) {
      auto* context = api->open_device(card);
      if (context != nullptr)
        made->context = {context, api->close_device};
      usable =
          context != nullptr ? made->choose_port(config) : fail_errno(errc::io, "cannot open it");
    }
    auto* domain = usable ? api->alloc_pd(made->context.get()) : nullptr;
    if (domain != nullptr) {
      made->domain = {domain, api->dealloc_pd};
      return made;
    }
    reasons.push_back(
        about(made->name, usable ? error{errc::io, "no protection domain"} : usable.error())
            .message);
  }
  return fail(errc::no_capable_backend, "no RDMA device {}",
              reasons.empty() ? "was found" : fmt::format("can be used ({})", join(reasons, "; ")));
}

status device::choose_port(const transport_config& config) {
  api->query_device(context.get(), &limits);
  for (int number = 1; number <= limits.phys_port_cnt; ++number) {
    port = static_cast<std::uint8_t>(number);
    if ((config.rdma_port == 0 || config.rdma_port == number) &&
        api->query_port(context.get(), port, &port_facts) == 0 &&
        port_facts.state == IBV_PORT_ACTIVE)
      return choose_gid(config.rdma_gid_index);
  }
  return config.rdma_port == 0 ? fail(errc::io, "no port is active")
                               : fail(errc::io, "port {} is not active", config.rdma_port);
}

status device::choose_gid(int wanted) {
  int best = -1;
  for (int index = 0; index < port_facts.gid_tbl_len; ++index) {
    ibv_gid_entry entry{};
    if ((wanted < 0 || wanted == index) &&
        api->query_gid_ex(context.get(), port, index, &entry, 0, sizeof entry) == 0 &&
        merit_of(entry) > best) {
      best = merit_of(entry);
      gid = entry;
    }
  }
  if (best < 0)
    return fail(errc::io, "port {} has no GID{}", port,
                wanted < 0 ? "" : fmt::format(" {}", wanted));
  return {};
}

result<registration> device::cover(void* data, std::size_t size, int access, gpu::port* holder) {
  const auto begin = reinterpret_cast<std::uintptr_t>(data);
  // Declared before the lock: if it is the last owner, letting go takes that lock.
  registration nearest;
  std::unique_lock lock{mutex_};
  if (auto after = live_.upper_bound({access, begin});
      after != live_.begin() && (--after)->first.first == access) {
    nearest = after->second.lock();
    if (nearest && begin + size <= after->first.second + nearest->length)
      return nearest;
  }
  lock.unlock();
  ibv_mr* region = nullptr;
  if (holder != nullptr)
    if (const auto buffer = holder->hardware().export_dma_buffer(begin, size))
      region =
          api->reg_dmabuf_mr(domain.get(), buffer->offset, size, begin, buffer->file.get(), access);
  // For a GPU's memory, this needs the nvidia-peermem module.
  if (region == nullptr)
    region = api->reg_mr(domain.get(), data, size, access);
  if (region == nullptr)
    return fail_errno(errc::out_of_memory, "cannot register {} with {}; see ulimit -l",
                      format_size(size), name);
  const std::pair key{access, begin};
  registration made{region, [self = shared_from_this(), key](ibv_mr* ended) {
                      self->api->dereg_mr(ended);
                      const std::lock_guard leaving{self->mutex_};
                      if (const auto entry = self->live_.find(key);
                          entry != self->live_.end() && entry->second.expired())
                        self->live_.erase(entry);
                    }};
  lock.lock();
  live_[key] = made;
  return made;
}

} // namespace towpath::rdma
