// GPUDirect RDMA, between the stand-in's cards and the GPU's double or the stand-in for CUDA.

#include <rdma/rdma_channel.hpp>
#include <support/gpus.hpp>

namespace towpath::test {
namespace {

constexpr paged_records::shape blocks{.records = 12, .layers = 4, .tiles = 8, .tile_bytes = 16384};

struct gpu_and_cards : with_gpu {
  explicit gpu_and_cards(bool direct = true) {
    std::vector cards{roce_card("host", 0, 1), roce_card("guest", 0, 2)};
    cards[0].reaches_gpus = cards[1].reaches_gpus = direct;
    stand_in().install(cards);
    link.emplace(rdma_settings{"host"}, rdma_settings{"guest"}, 8 * mib, way);
    BOOST_REQUIRE(link->opens());
  }

  /// Stores pages of the GPU's and loads them into others, and compares both with the CPU's work.
  void round_trip(const paged_records::shape& sizes, bool by_layer) const {
    paged_records source{sizes};
    paged_records got{sizes};
    fill_counting(source.bytes, sizes.tile_bytes + (by_layer ? 1 : 0));
    const auto move = [&](paged_records& pages, transfer_direction direction) {
      const gpu_mirror on_gpu{*way, pages.bytes};
      const auto request =
          pages.request(*link->memory, direction, by_layer && direction == transfer_direction::read,
                        on_gpu.of(pages.view()).data);
      request->gpu = must(way->after(0));
      auto checksums = must(link->run(*request)).checksums;
      on_gpu.fetch();
      return checksums;
    };
    const auto stored = move(source, transfer_direction::write);
    BOOST_CHECK(move(got, transfer_direction::read) == stored && got.bytes == source.bytes);
    BOOST_CHECK(
        must(link->memory->transfer(*got.request(*link->memory, transfer_direction::read), {}))
            .checksums == stored);
  }

  static std::size_t registrations() {
    return stand_in().report("host").registrations + stand_in().report("guest").registrations;
  }

  static std::size_t live_registrations() {
    return stand_in().report("host").live_registrations +
           stand_in().report("guest").live_registrations;
  }

  std::optional<rdma_channel> link;
};

} // namespace

BOOST_AUTO_TEST_SUITE(rdma_gpu_test)

BOOST_FIXTURE_TEST_CASE(blocks_go_straight_to_and_from_a_gpu_which_is_registered_once,
                        gpu_and_cards) {
  round_trip(blocks, false);
  const auto warm = registrations();
  round_trip(blocks, true);
  BOOST_TEST(registrations() == warm);
  BOOST_TEST(stand_in().report("guest").gpu_bytes == 4 * blocks.records * blocks.record_bytes());
}

BOOST_FIXTURE_TEST_CASE(blocks_that_the_cpu_must_check_go_through_pinned_memory, gpu_and_cards) {
  round_trip({.records = 5, .layers = 2, .tiles = 3, .tile_bytes = 520}, true);
  BOOST_TEST(stand_in().report("guest").gpu_bytes == 0);
}

BOOST_AUTO_TEST_CASE(without_gpudirect_pinned_memory_is_used_and_the_reason_is_given,
                     TOWPATH_ON_THE_DOUBLE) {
  const gpu_and_cards machine{false};
  machine.round_trip(blocks, false);
  const auto warm = gpu_and_cards::registrations();
  machine.round_trip(blocks, true);
  BOOST_TEST(gpu_and_cards::registrations() == warm);
  BOOST_TEST(warning_about("rdma_degraded", "GPUDirect").ends_with("dma-buf or nvidia-peermem"));

  paged_records source{blocks};
  paged_records got{blocks};
  fill_counting(source.bytes, 4);
  const gpu_mirror into{*machine.way, got.bytes};
  const auto& link = machine.link.value();
  BOOST_TEST(fails(link.host.path->expose(link.invited.channel, into.of(got.view())),
                   errc::not_implemented, "nvidia-peermem"));
  must(link.pull(must(link.host.path->expose(link.invited.channel, source.view())),
                 into.of(got.view())));
  into.fetch();
  BOOST_CHECK(got.bytes == source.bytes);
}

BOOST_FIXTURE_TEST_CASE(a_gpus_allocation_is_registered_once_and_until_it_is_freed, gpu_and_cards) {
  const auto idle = live_registrations();
  // An allocator gives the same addresses again, to memory that an old registration would miss.
  for (std::uint64_t round = 0; round < 3; ++round) {
    paged_records source{{.records = 4, .tile_bytes = 8192}};
    paged_records got{source.sizes};
    fill_counting(source.bytes, round);
    const gpu_mirror from{*way, source.bytes};
    const gpu_mirror into{*way, got.bytes};
    const auto before = registrations();
    for (std::int64_t part = 0; part < 4; ++part) {
      const auto part_of = [part](const tensor_view& whole) {
        return must(whole.slice(0, part * 8192, (part + 1) * 8192));
      };
      const auto exposed = part_of(from.of(source.view()));
      BOOST_TEST(link->host.path->exposes_slowly(exposed) == (part == 0));
      must(link->pull(must(link->host.path->expose(link->invited.channel, exposed)),
                      part_of(into.of(got.view()))));
    }
    into.fetch();
    BOOST_CHECK(got.bytes == source.bytes);
    BOOST_TEST(registrations() - before == 2);
  }
  BOOST_TEST(eventually([idle] { return live_registrations() == idle; }));
}

BOOST_FIXTURE_TEST_CASE(memory_in_no_single_allocation_is_registered_only_while_it_is_exposed,
                        gpu_and_cards, TOWPATH_ON_THE_DOUBLE) {
  paged_records source{blocks};
  paged_records got{blocks};
  fill_counting(source.bytes, 5);
  const auto idle = stand_in().report("host").live_registrations;
  must(link->pull(must(link->host.path->expose(link->invited.channel,
                                               simulator::simulated_gpus::on_gpu(source.view()))),
                  simulator::simulated_gpus::on_gpu(got.view())));
  BOOST_CHECK(got.bytes == source.bytes);
  BOOST_TEST(stand_in().report("host").live_registrations == idle);
  BOOST_TEST(stand_in().report("guest").gpu_bytes == got.bytes.size());
}

BOOST_FIXTURE_TEST_CASE(host_memory_shares_a_registration_only_while_it_is_held, gpu_and_cards) {
  paged_records source{blocks};
  const auto before = stand_in().report("host");
  {
    const auto first = must(link->host.path->expose(link->invited.channel, source.view()));
    const auto second = must(link->host.path->expose(link->invited.channel, source.view()));
    BOOST_TEST(stand_in().report("host").registrations == before.registrations + 1);
  }
  BOOST_TEST(stand_in().report("host").live_registrations == before.live_registrations);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
