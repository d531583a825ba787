// Which cards and addresses are used, on machines that the stand-in makes up.

#include <rdma/rdma_channel.hpp>
#include <support/gpus.hpp>
#include <support/temporary_folder.hpp>

#include <filesystem>
#include <fstream>

#include <sched.h>

namespace towpath::test {
namespace {

namespace fs = std::filesystem;
using names = std::vector<std::string>;

names chosen(const rdma_settings& settings = {}, const gpu::device* target = nullptr) {
  names found;
  for (const auto& card : must(rdma::open_cards(settings, target)))
    found.push_back(card->name);
  return found;
}

verbs::card_facts infiniband_card(const std::string& name, int number) {
  return {name, {{fmt::format("fe80::{}", number), IBV_GID_TYPE_IB}}};
}

bool connects(const rdma_settings& of_host = {"host"}, const rdma_settings& of_guest = {"guest"}) {
  const rdma_channel link{of_host, of_guest};
  return link.opens() && link.loads_right({});
}

/// Two processors. The double's GPU 0 shares a switch with two cards of the first, and its GPU 1
/// has only the host bridge in common with a card of the second. We run on the second.
struct gpu_server : with_gpu {
  gpu_server() {
    add_device("pci0000:00/port0/switch0/0000:01:00.0", 0);
    add_device("pci0000:80/port0/0000:02:00.0", 1);
    add_card("beside0", "pci0000:00/port0/switch0/0000:11:00.0", 0);
    add_card("beside1", "pci0000:00/port0/switch0/0000:12:00.0", 0);
    add_card("first", "pci0000:00/port1/0000:13:00.0", 0);
    add_card("second0", "pci0000:80/port1/0000:14:00.0", 1);
    add_card("second1", "pci0000:c0/port0/0000:15:00.0", 1);
    fs::create_directories(root / fmt::format("devices/system/node/node1/cpu{}", ::sched_getcpu()));
    stand_in().install(cards);
  }

  fs::path add_device(const std::string& way_to_it, int node) const {
    auto own = root / "devices" / way_to_it;
    fs::create_directories(own);
    std::ofstream{own / "numa_node"} << node << '\n';
    fs::create_directories(root / "bus/pci/devices");
    fs::create_directory_symlink(own, root / "bus/pci/devices" / own.filename());
    return own;
  }

  void add_card(const std::string& name, const std::string& way_to_it, int node) {
    fs::create_directories(root / "class/infiniband" / name);
    fs::create_directory_symlink(add_device(way_to_it, node),
                                 root / "class/infiniband" / name / "device");
    cards.push_back(roce_card(name, 0, static_cast<int>(cards.size()) + 1));
    cards.back().sysfs = root;
  }

  temporary_folder folder;
  fs::path root = folder.path();
  std::vector<verbs::card_facts> cards;
};

} // namespace

BOOST_AUTO_TEST_SUITE(rdma_cards_test)

BOOST_AUTO_TEST_CASE(a_management_card_a_storage_card_and_an_uncabled_one_are_left_out) {
  std::vector cards{roce_card("management", 0, 1), roce_card("storage", 1, 1),
                    infiniband_card("slow", 1),    infiniband_card("uncabled", 2),
                    infiniband_card("mlx5_4", 3),  infiniband_card("mlx5_5", 4)};
  cards[0].speed = 32;
  cards[2].speed = 64;
  cards[3].up = false;
  stand_in().install(cards);
  BOOST_TEST(chosen() == (names{"mlx5_4", "mlx5_5"}));
  BOOST_TEST(chosen({" storage, management,storage,"}) == (names{"storage", "management"}));
  BOOST_TEST(chosen({"uncabled,slow,mlx5_9"}) == (names{"uncabled", "slow"}));
  BOOST_TEST(warning_about("rdma_card_down", "uncabled,slow,mlx5_9")
                 .find("uncabled: no port is active; \"mlx5_9\" is not one of management, ") !=
             std::string::npos);
  BOOST_TEST(fails(rdma::open_cards({"mlx5_9"}), errc::no_capable_backend, "mlx5_4, mlx5_5"));
  BOOST_TEST(
      fails(rdma::open_cards({.port = 2}), errc::no_capable_backend, "port 2 is not active"));
}

BOOST_FIXTURE_TEST_CASE(the_cards_nearest_to_the_gpu_or_the_processor_are_taken, gpu_server) {
  BOOST_TEST(chosen({}, &way->hardware()) == (names{"beside0", "beside1"}));
  BOOST_TEST(chosen({}, &must(gpu::open({device_kind::cuda, 1}))->hardware()) == names{"second0"});
  BOOST_TEST(chosen() == (names{"second0", "second1"}));
}

BOOST_FIXTURE_TEST_CASE(a_load_takes_the_cards_beside_its_gpu_for_as_long_as_they_work,
                        gpu_server) {
  const rdma_channel link{{"second1"}, {"beside0,beside1,first,second0"}, 8 * mib};
  BOOST_REQUIRE(link.opens() && link.comes_to_use({"beside0", "beside1", "first", "second0"}));
  paged_records pages{{.records = 8, .tiles = 64, .tile_bytes = 16384}};
  const gpu_mirror on_gpu{*way, pages.bytes};
  const auto cards_of_a_load = [&] {
    traffic::reset();
    const auto request =
        pages.request(*link.memory, transfer_direction::read, false, on_gpu.of(pages.view()).data);
    request->gpu = must(way->after(0));
    must(link.run(*request));
    names used;
    for (const auto& [card, bytes] : traffic::so_far().bytes_by_card)
      used.push_back(card);
    return used;
  };
  BOOST_TEST(cards_of_a_load() == (names{"beside0", "beside1"}));
  stand_in().set_link("beside0", verbs::link_state::down);
  stand_in().set_link("beside1", verbs::link_state::down);
  cards_of_a_load();
  BOOST_TEST(cards_of_a_load() == names{"first"});
}

BOOST_AUTO_TEST_CASE(eight_cards_find_their_partners_in_any_order_and_share_alike) {
  std::vector<verbs::card_facts> cards;
  names hosts;
  names guests;
  for (int rail = 0; rail < 8; ++rail) {
    cards.push_back(roce_card(hosts.emplace_back(fmt::format("host{}", rail)), 7 - rail, 1));
    cards.push_back(roce_card(guests.emplace_back(fmt::format("guest{}", rail)), rail, 2));
  }
  stand_in().install(cards);
  const rdma_channel link{{fmt::format("{}", fmt::join(hosts, ","))},
                          {fmt::format("{}", fmt::join(guests, ","))},
                          32 * mib};
  BOOST_REQUIRE(link.opens() && link.comes_to_use(guests));
  traffic::reset();
  BOOST_TEST(link.loads_right({.records = 32, .tiles = 64, .tile_bytes = 16384}));
  for (const auto& card : guests)
    BOOST_TEST(traffic::so_far().bytes_by_card[card] >= 2 * mib);
}

BOOST_AUTO_TEST_CASE(lone_cards_spread_over_a_nodes_and_each_has_a_second_partner) {
  const std::vector<rdma::gid> ours(1);
  const std::vector<rdma::gid> theirs(8);
  for (std::size_t client = 0; client < 8; ++client)
    BOOST_CHECK(rdma::pair_cards(ours, theirs, client) ==
                (std::vector<rdma::card_pair>{{0, client}, {0, (client + 1) % 8}}));
}

BOOST_AUTO_TEST_CASE(a_partner_on_another_fabric_is_passed_over) {
  std::vector cards{infiniband_card("host0", 1), infiniband_card("host1", 2),
                    infiniband_card("guest0", 3), infiniband_card("guest1", 4)};
  cards[0].network = cards[3].network = 1;
  stand_in().install(cards);
  BOOST_TEST(connects({"host0,host1"}, {"guest0,guest1"}));
}

BOOST_AUTO_TEST_CASE(an_ipv6_address_that_routes_beats_a_link_local_one_and_roce_v1) {
  const auto table = [](const std::string& address) {
    return std::vector<verbs::gid_facts>{{"fe80::1", IBV_GID_TYPE_ROCE_V1},
                                         {"fe80::1"},
                                         {""},
                                         {address, IBV_GID_TYPE_ROCE_V1},
                                         {address}};
  };
  stand_in().install({{"host", table("fd00::1")}, {"guest", table("fd00::2")}});
  BOOST_TEST(connects());
  BOOST_TEST(stand_in().report("host").path.grh.sgid_index == 4);
  BOOST_TEST(stand_in().report("guest").path.grh.sgid_index == 4);
  const rdma_channel link_local{{.device = "host", .gid_index = 1}, {"guest"}};
  BOOST_TEST(fails(link_local.guest.await_close(link_local.channel), errc::unreachable,
                   "3 tries to connect failed"));
}

BOOST_AUTO_TEST_CASE(a_card_with_both_families_takes_the_one_that_its_peer_has) {
  stand_in().install({{"both", {{"fd00::1"}, {"::ffff:10.0.0.1"}}}, {"ipv6", {{"fd00::2"}}}});
  BOOST_TEST(connects({"both"}, {"ipv6"}));
  BOOST_TEST(connects({"ipv6"}, {"both"}));
}

BOOST_AUTO_TEST_CASE(infiniband_has_a_routing_header_only_if_either_port_requires_one) {
  for (const int required : {0, 1, 2}) {
    std::vector cards{infiniband_card("host", 1), infiniband_card("guest", 2)};
    cards[0].grh_required = required == 1;
    cards[1].grh_required = required == 2;
    stand_in().install(cards);
    BOOST_TEST(connects());
    for (const auto& each : cards)
      BOOST_TEST(stand_in().report(each.name).path.is_global == (required == 0 ? 0 : 1));
  }
}

BOOST_AUTO_TEST_CASE(a_card_without_reliable_connections_is_refused_and_nixl_is_named) {
  auto efa = infiniband_card("rdmap16s27", 1);
  efa.has_reliable_connections = false;
  stand_in().install({efa});
  const auto reason = rdma::rdma_backend().operations.at("transfer").probe();
  BOOST_TEST(reason.value_or("") == "no RDMA device can be used (rdmap16s27: it has no reliable "
                                    "connections; on AWS EFA, use the relay type nixl)");
  stand_in().install({efa, roce_card("mlx5_0", 0, 1)});
  BOOST_TEST(chosen() == names{"mlx5_0"});
}

BOOST_AUTO_TEST_CASE(the_class_the_level_the_partition_and_relaxed_ordering_reach_the_cards) {
  stand_in().install({roce_card("host", 0, 1), roce_card("guest", 0, 2)});
  const auto on = [](const char* card) {
    return rdma_settings{.device = card, .traffic_class = 106, .service_level = 3, .pkey_index = 2};
  };
  BOOST_TEST(connects(on("host"), on("guest")));
  for (const auto* card : {"host", "guest"}) {
    const auto seen = stand_in().report(card);
    BOOST_TEST((seen.path.grh.traffic_class == 106 && seen.path.sl == 3 && seen.pkey_index == 2));
    BOOST_TEST(seen.live_registrations + seen.live_queue_pairs == 0);
  }
  // The arena has it. Its guards must be read in order, and so do not.
  BOOST_TEST(stand_in().report("host").bytes_with_relaxed_ordering == mib);
  BOOST_TEST(stand_in().report("guest").bytes_with_relaxed_ordering >= 32 * mib);
  BOOST_TEST(fails(rdma::open_cards({.pkey_index = 4}), errc::no_capable_backend,
                   "port 1 has no partition key 4"));
}

BOOST_AUTO_TEST_CASE(a_process_that_may_lock_little_memory_gets_a_small_ring_and_is_told) {
  std::vector cards{roce_card("host", 0, 1), roce_card("guest", 0, 2)};
  cards[1].largest_registration = 8 * mib;
  stand_in().install(cards);
  const rdma_channel link{{"host"}, {"guest"}, 8 * mib};
  BOOST_TEST((link.opens() && link.loads_right({.records = 4, .tiles = 8, .tile_bytes = 1 << 18})));
  BOOST_TEST(warning_about("rdma_degraded", "buffers").ends_with("see ulimit -l"));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
