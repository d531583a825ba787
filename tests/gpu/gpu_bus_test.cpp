// How large KV copies cross the bus.

#include <support/gpu_blocks.hpp>

#include <towpath/core/gpu/copy_pieces.hpp>
#include <towpath/core/transfer_errors.hpp>

namespace towpath::test {
namespace {

using counters = simulator::simulated_gpus::counters;

enum class placed { in_a_row, scattered, on_the_gpu };

packed_records records_at(std::byte* start, std::uint64_t size, std::size_t count, placed where) {
  std::vector<std::uint32_t> slots(count);
  std::iota(slots.begin(), slots.end(), 0);
  packed_records records{.first_span = slots};
  if (where == placed::scattered)
    std::ranges::shuffle(slots, std::mt19937_64{2});
  for (const auto slot : slots)
    records.spans.emplace_back(start + slot * size, size);
  return records;
}

struct bus_copies : with_gpu {
  /// Stores and loads, compares with the CPU, and returns what the double counted for each.
  std::array<counters, 2> round_trip(gpu_blocks::shape shape, placed where, bool by_layer,
                                     bool has_room = true) const {
    gpu_blocks blocks{*way, shape};
    const auto size = blocks.on_cpu.record_bytes;
    std::vector<std::byte> expected(size * shape.blocks, std::byte{7});
    const bool on_gpu = where == placed::on_the_gpu;
    const auto memory = must(on_gpu ? way->hardware().allocate(expected.size())
                                    : way->hardware().allocate_pinned(expected.size()));
    auto* start = gpu::pointer_to(memory.start);
    if (!on_gpu)
      std::ranges::copy(expected, start);
    const auto checksums =
        packed_copy(copy_direction::pack, blocks.on_cpu, blocks.pages,
                    records_at(expected.data(), size, shape.blocks, where), kernels, {});
    const auto mine = must(way->take_lane());
    must(mine->table_copy.of_size(mib));
    std::array<counters, 2> counted;
    for (const auto direction : {copy_direction::pack, copy_direction::unpack}) {
      if (direction == copy_direction::unpack)
        blocks.overwrite(*way, 2);
      std::size_t stages = 0;
      const auto on_stage = [&](std::size_t stage) {
        BOOST_REQUIRE_EQUAL(stage, stages++);
        const auto end = (stage + 1) * size / shape.layers;
        for (std::size_t at = 0; direction == copy_direction::pack && !on_gpu && at < shape.blocks;
             ++at)
          BOOST_REQUIRE(
              std::memcmp(start + at * size + end - 8, &expected[at * size + end - 8], 8) == 0);
      };
      if (gpus)
        gpus->set({.can_allocate = has_room});
      const auto before = gpus ? gpus->count() : counters{};
      BOOST_REQUIRE(
          must(gpu::paged_copy(*mine, direction, blocks.on_gpu, blocks.pages,
                               records_at(start, size, shape.blocks, where), kernels,
                               {std::span{blocks.layer_ends}.first(by_layer ? shape.layers : 0),
                                on_stage})) == checksums);
      BOOST_TEST(stages == (by_layer ? shape.layers : 0));
      auto& after = counted[direction == copy_direction::pack ? 0 : 1];
      after = gpus ? gpus->count() : counters{};
      for (const auto field : {&counters::launches, &counters::copies, &counters::copied_bytes,
                               &counters::kernel_bus_bytes, &counters::overlaps})
        after.*field -= before.*field;
    }
    if (gpus)
      gpus->set({});
    BOOST_REQUIRE(on_gpu || std::memcmp(start, expected.data(), expected.size()) == 0);
    BOOST_REQUIRE(blocks.has_first_bytes());
    return counted;
  }

  copy_kernels kernels = must(select_copy_kernels());
};

struct plan_counts {
  std::size_t launches = 0;
  std::size_t copies = 0;
  std::uint64_t kernel_bus_bytes = 0;
};

/// The plan alone, for 512 blocks of Llama 3 8B, which are 1 GiB.
plan_counts plan_of(std::uint32_t ranks, placed where, bool by_layer) {
  auto* nowhere = gpu::pointer_to(gib);
  packed_layout layout{.record_bytes = 2 * mib};
  std::vector<std::uint32_t> ends;
  for (std::uint32_t half = 0; half < 64; ++half) {
    layout.groups.push_back({nowhere, 0, 8 / ranks, 4096, 16, 256, 128, 2, 2, half * 32 * kib});
    if (by_layer && half % 2 == 1)
      ends.push_back(half + 1);
  }
  const gpu::tile_tables tables{layout, std::vector<std::int64_t>(512),
                                records_at(nowhere, 2 * mib, 512, where)};
  plan_counts counts;
  for (const auto& piece : gpu::cut_into_pieces(tables, ends, true)) {
    BOOST_REQUIRE(piece.bytes() <= 16 * mib);
    BOOST_REQUIRE(!by_layer || piece.end_group <= std::max(2 * piece.first_group, 2U));
    const auto copies = gpu::copies_to_records(tables, piece, 4 * gib, {}).size();
    ++counts.launches;
    counts.copies += copies;
    counts.kernel_bus_bytes += copies == 0 ? piece.bytes() : 0;
  }
  BOOST_TEST_MESSAGE(ranks << " ranks, scattered " << (where == placed::scattered) << ", by layer "
                           << by_layer << ": " << counts.launches << " launches, " << counts.copies
                           << " copies, " << counts.kernel_bus_bytes / mib << " MiB by kernels");
  return counts;
}

} // namespace

BOOST_FIXTURE_TEST_SUITE(gpu_bus_test, bus_copies)

BOOST_AUTO_TEST_CASE(the_copy_engine_crosses_the_bus_while_few_blocks_pack_the_next_piece) {
  for (const auto& counted : round_trip({.blocks = 10, .layers = 32}, placed::in_a_row, false))
    if (gpus) {
      BOOST_TEST(counted.kernel_bus_bytes == 0U);
      BOOST_TEST(counted.copied_bytes / mib == 20U);
      BOOST_TEST(counted.launches == 5U);
      // The tables and the checksums are one each.
      BOOST_TEST(counted.copies == 5U + 2);
      BOOST_TEST(counted.overlaps >= 2U);
      BOOST_TEST(counted.max_blocks == 12U);
      BOOST_TEST(counted.high_priority_launches == 0U);
    }
}

BOOST_AUTO_TEST_CASE(a_layer_of_evenly_spaced_blocks_is_one_copy) {
  for (const auto& counted : round_trip({.blocks = 8, .layers = 8}, placed::in_a_row, true))
    BOOST_TEST((!gpus || (counted.copies == 8 + 2 && counted.kernel_bus_bytes == 0)));
}

BOOST_AUTO_TEST_CASE(layers_of_scattered_blocks_go_together_after_the_first) {
  for (const auto& counted : round_trip({.blocks = 8, .layers = 16}, placed::scattered, true))
    if (gpus) {
      // They go as 1, 1, 2, 4 and 8.
      BOOST_TEST(counted.launches == 5U);
      BOOST_TEST(counted.kernel_bus_bytes == 8 * 2 * 64 * kib);
    }
}

BOOST_AUTO_TEST_CASE(a_rank_moves_its_own_heads_as_rows_and_leaves_the_others) {
  for (const auto where : {placed::in_a_row, placed::scattered})
    for (const bool by_layer : {false, true})
      for (const auto& counted :
           round_trip({.blocks = 32, .layers = 8, .heads = 4, .ranks = 2}, where, by_layer))
        if (gpus && (where == placed::in_a_row || !by_layer)) {
          BOOST_TEST(counted.kernel_bus_bytes == 0U);
          BOOST_TEST(counted.copies <= 32U + 2);
        }
}

BOOST_AUTO_TEST_CASE(records_on_the_gpu_are_one_launch_and_cross_no_bus) {
  for (const auto& counted : round_trip({.blocks = 4, .layers = 32}, placed::on_the_gpu, false))
    BOOST_TEST((!gpus || (counted.launches == 1 && counted.copied_bytes < 8 * kib &&
                          counted.kernel_bus_bytes == 0)));
}

BOOST_AUTO_TEST_CASE(with_no_room_for_a_scratch_the_kernel_crosses_the_bus, TOWPATH_ON_THE_DOUBLE) {
  for (const auto& counted : round_trip({.blocks = 1, .layers = 8}, placed::in_a_row, false, false))
    BOOST_TEST(counted.kernel_bus_bytes == 512 * kib);
}

BOOST_AUTO_TEST_CASE(a_gibibyte_takes_few_copies_however_it_lies) {
  BOOST_TEST(plan_of(1, placed::in_a_row, false).copies == 64U);
  BOOST_TEST(plan_of(1, placed::in_a_row, true).copies == 64U);
  BOOST_TEST(plan_of(1, placed::scattered, false).copies <= 512U);
  const auto worst = plan_of(1, placed::scattered, true);
  BOOST_TEST(worst.copies < 2000U);
  BOOST_TEST(worst.kernel_bus_bytes <= gib / 16);
  for (const bool by_layer : {false, true}) {
    const auto rank = plan_of(8, placed::in_a_row, by_layer);
    BOOST_TEST((rank.copies <= 64 && rank.kernel_bus_bytes == 0));
    BOOST_TEST(plan_of(8, placed::scattered, by_layer).copies <= 512U);
  }
}

BOOST_AUTO_TEST_CASE(a_copy_that_is_stopped_or_fails_leaves_no_work_behind, TOWPATH_ON_THE_DOUBLE) {
  const gpu_blocks blocks{*way, {.blocks = 8, .layers = 4}};
  const auto memory = must(way->hardware().allocate_pinned(blocks.bytes()));
  const auto records =
      records_at(gpu::pointer_to(memory.start), blocks.on_cpu.record_bytes, 8, placed::in_a_row);
  const auto mine = must(way->take_lane());
  const auto copy = [&](int round, const gpu::stop_check& stopped) {
    return gpu::paged_copy(*mine, round % 2 == 0 ? copy_direction::pack : copy_direction::unpack,
                           blocks.on_gpu, blocks.pages, records, kernels,
                           {.stage_ends = blocks.layer_ends, .stopped = stopped});
  };
  const auto checksums = must(copy(0, {}));
  const auto launches = gpus->count().launches;
  BOOST_CHECK(fails(copy(0, [&] { return gpus->count().launches == launches + 2; }),
                    transfer_stopped().code));
  BOOST_TEST(gpus->count().launches == launches + 2);
  BOOST_TEST(gpus->count().queued == 0U);
  gpus->set({.error = 0.03});
  int failures = 0;
  for (int round = 0; round < 40; ++round) {
    const auto copied = copy(round, {});
    failures += copied ? 0 : 1;
    BOOST_REQUIRE(copied ? *copied == checksums : copied.error().code == errc::io);
    BOOST_REQUIRE_EQUAL(gpus->count().queued, 0U);
  }
  BOOST_TEST((failures > 0 && failures < 40));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
