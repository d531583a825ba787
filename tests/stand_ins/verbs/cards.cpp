// Devices, ports and registered memory, and the tests' control over them.

#include <stand_ins/verbs/world.hpp>

#include <towpath/simulator/host_machine.hpp>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <arpa/inet.h>
#include <sys/mman.h>
#include <unistd.h>

#undef ibv_query_port

namespace towpath::test::verbs {
namespace {

void list_cards(world& all, const std::vector<card_facts>& cards) {
  all.listed.clear();
  for (const auto& facts : cards) {
    auto& made = all.cards.emplace_back();
    made.facts = facts;
    made.lid = static_cast<std::uint16_t>(all.cards.size());
    made.link = facts.up ? link_state::up : link_state::down;
    made.transport_type = IBV_TRANSPORT_IB;
    (facts.sysfs + "/class/infiniband/" + facts.name)
        .copy(made.ibdev_path, sizeof made.ibdev_path - 1);
    for (const auto& each : facts.gids)
      ::inet_pton(AF_INET6, each.address.c_str(), &made.gids.emplace_back());
    all.listed.push_back(&made);
  }
}

class control final : public fabric {
public:
  void install(const std::vector<card_facts>& cards) override {
    const std::lock_guard lock{all_.mutex};
    list_cards(all_, cards);
  }

  void set_link(const std::string& name, link_state state) override {
    const std::lock_guard lock{all_.mutex};
    named(name).link = state;
    named(name).requests_until_cut.reset();
    all_.changed.notify_all();
  }

  void cut_link_after(const std::string& name, std::size_t requests) override {
    const std::lock_guard lock{all_.mutex};
    named(name).requests_until_cut = requests;
  }

  card_report report(const std::string& name) override {
    const std::lock_guard lock{all_.mutex};
    auto counted = named(name).counted;
    counted.live_registrations = named(name).regions.size();
    return counted;
  }

private:
  card& named(const std::string& name) {
    const auto found =
        std::ranges::find(all_.listed, name, [](const card* each) { return each->facts.name; });
    if (found == all_.listed.end())
      broken_rule("a test names only cards that it has installed");
    return **found;
  }

  world& all_ = world::get();
};

ibv_mr* refuse(int cause) {
  errno = cause;
  return nullptr;
}

} // namespace

world& world::get() {
  // It is never destroyed, since the wire's thread runs until the process ends.
  static auto* const all = [] {
    auto* made = new world;
    list_cards(*made, {{"rxe0", {{"fe80::1"}, {"::ffff:10.99.0.1"}}},
                       {"rxe1", {{"fe80::2"}, {"::ffff:10.99.0.2"}}},
                       {"rxe2", {{"fe80::3"}, {"::ffff:10.99.1.1"}}, 1},
                       {"rxe3", {{"fe80::4"}, {"::ffff:10.99.1.2"}}, 1}});
    return made;
  }();
  return *all;
}

void broken_rule(const char* rule) {
  std::fprintf(stderr, "the stand-in for libibverbs found a rule broken: %s\n", rule);
  std::abort();
}

extern "C" {

fabric* stand_in_fabric() {
  static control only;
  return &only;
}

ibv_device** ibv_get_device_list(int* count) {
  auto& all = world::get();
  const std::lock_guard lock{all.mutex};
  auto** list = new ibv_device* [all.listed.size() + 1] {};
  std::ranges::copy(all.listed, list);
  *count = static_cast<int>(all.listed.size());
  return list;
}

void ibv_free_device_list(ibv_device** list) {
  delete[] list;
}

const char* ibv_get_device_name(ibv_device* device) {
  return static_cast<card*>(device)->facts.name.c_str();
}

ibv_context* ibv_open_device(ibv_device* device) {
  auto* made = new ibv_context{.device = device};
  set_operations(made->ops);
  return made;
}

int ibv_close_device(ibv_context* context) {
  delete context;
  return 0;
}

int ibv_query_device(ibv_context*, ibv_device_attr* limits) {
  *limits = {
      .max_qp_wr = 32768, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .phys_port_cnt = 1};
  return 0;
}

int ibv_query_port(ibv_context* context, std::uint8_t port, _compat_ibv_port_attr* into) {
  const auto& which = card_of(context);
  const std::lock_guard lock{world::get().mutex};
  *reinterpret_cast<ibv_port_attr*>(into) = {
      .state = which.link == link_state::down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
      .active_mtu = IBV_MTU_4096,
      .gid_tbl_len = static_cast<int>(which.gids.size()),
      .pkey_tbl_len = 4,
      .lid = which.is_ethernet() ? std::uint16_t{} : which.lid,
      .active_width = 2,
      .active_speed = which.facts.speed,
      .link_layer = static_cast<std::uint8_t>(which.is_ethernet() ? IBV_LINK_LAYER_ETHERNET
                                                                  : IBV_LINK_LAYER_INFINIBAND),
      .flags = static_cast<std::uint8_t>(which.facts.grh_required ? IBV_QPF_GRH_REQUIRED : 0)};
  return port == 1 ? 0 : EINVAL;
}

int _ibv_query_gid_ex(ibv_context* context, std::uint32_t port, std::uint32_t index,
                      ibv_gid_entry* entry, std::uint32_t, std::size_t) {
  const auto& which = card_of(context);
  if (index >= which.gids.size() || which.facts.gids[index].address.empty())
    return ENODATA;
  *entry = {which.gids[index], index, port, which.facts.gids[index].type};
  return 0;
}

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  return new ibv_pd{context};
}

int ibv_dealloc_pd(ibv_pd* domain) {
  auto& all = world::get();
  const std::lock_guard lock{all.mutex};
  const auto is_in_it = [domain](const auto& each) { return each.second->pd == domain; };
  if (std::ranges::any_of(card_of(domain->context).regions, is_in_it) ||
      std::ranges::any_of(all.pairs, is_in_it))
    broken_rule("a protection domain outlives its regions and queue pairs");
  delete domain;
  return 0;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* start, std::size_t size, std::uint64_t address,
                         unsigned access) {
  auto& which = card_of(domain->context);
  if (address != reinterpret_cast<std::uintptr_t>(start) || size == 0 ||
      (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE)) == IBV_ACCESS_REMOTE_WRITE)
    return refuse(EINVAL);
  constexpr auto gpu_bit = simulator::host_machine::gpu_bit;
  const bool on_gpu = (address & gpu_bit) != 0;
  if (on_gpu && !which.facts.reaches_gpus)
    return refuse(EFAULT);
  if (size > which.facts.largest_registration)
    return refuse(ENOMEM);
  const std::lock_guard lock{world::get().mutex};
  // As on Soft-RoCE, a key counts the card's registrations above its lowest byte. That byte is the
  // card's own, so that a key is of no use on another.
  const auto key =
      static_cast<std::uint32_t>(++which.counted.registrations << 8U | (which.lid & 0xffU));
  if ((access & IBV_ACCESS_RELAXED_ORDERING) != 0)
    which.counted.bytes_with_relaxed_ordering += size;
  return which.regions[key] =
             new memory_region{{domain->context, domain, start, size, 0, key, key},
                               access,
                               {gpu::pointer_to(address & ~gpu_bit), [](std::byte*) {}},
                               on_gpu};
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, std::uint64_t offset, std::size_t size,
                          std::uint64_t address, int descriptor, int access) {
  // The stand-in for CUDA gives a file whose position is the first byte of the range.
  void* pages = ::mmap(nullptr, offset + size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor,
                       ::lseek(descriptor, 0, SEEK_CUR));
  if (pages == MAP_FAILED || offset % 4096 != address % 4096)
    broken_rule("a dma-buf is open, and its offset agrees with the address within a page");
  const std::shared_ptr<void> mapped{pages, [=](void* used) { ::munmap(used, offset + size); }};
  auto* made = static_cast<memory_region*>(
      ibv_reg_mr_iova2(domain, gpu::pointer_to(address), size, address, access));
  if (made != nullptr) {
    made->bytes = {mapped, static_cast<std::byte*>(pages) + offset};
    made->on_gpu = true;
  }
  return made;
}

int ibv_dereg_mr(ibv_mr* region) {
  const std::lock_guard lock{world::get().mutex};
  card_of(region->context).regions.erase(region->lkey);
  delete static_cast<memory_region*>(region);
  return 0;
}

const char* ibv_wc_status_str(ibv_wc_status status) {
  return status == IBV_WC_RETRY_EXC_ERR    ? "transport retry counter exceeded"
         : status == IBV_WC_REM_ACCESS_ERR ? "remote access error"
                                           : "another error";
}

} // extern "C"

} // namespace towpath::test::verbs
