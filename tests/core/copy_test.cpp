#include <support/checks.hpp>
#include <support/random_tensors.hpp>

#include <towpath/core/copy/overlap.hpp>
#include <towpath/core/copy/packed_copy.hpp>
#include <towpath/core/os/thread_pool.hpp>

#include <algorithm>
#include <set>

namespace towpath::test {
namespace {

std::vector<std::string> usable_kernels() {
  std::vector<std::string> names;
  for (const auto& each : backend_registry::global().list())
    if (each.kind == "copy" && each.available)
      names.push_back(each.name);
  return names;
}

/// For a view of [pages, tiles, rows, columns].
packed_layout layout_of(const tensor_view& view) {
  const auto size = static_cast<std::uint32_t>(size_of(view.type));
  const auto count = [&view](int axis) { return static_cast<std::uint32_t>(view.shape[axis]); };
  const tile_group group{static_cast<std::byte*>(view.data),
                         view.strides[0] * size,
                         count(1),
                         view.strides[1] * size,
                         count(2),
                         view.strides[2] * size,
                         count(3),
                         view.strides[3] * size,
                         size};
  return {{group}, group.tiles * group.tile_bytes(), group.tiles};
}

std::set<const std::byte*> bytes_of(const tensor_view& view) {
  std::set<const std::byte*> all;
  each_element(view, [&](const std::byte* element) {
    for (std::size_t at = 0; at < size_of(view.type); ++at)
      all.insert(element + at);
  });
  return all;
}

bool share_a_byte(const tensor_view& first, const tensor_view& second) {
  return std::ranges::any_of(
      bytes_of(first), [other = bytes_of(second)](const auto* at) { return other.contains(at); });
}

/// A small tensor with any strides, up to 200 bytes after `base`.
tensor_view any_layout(seeded& dice, std::byte* base) {
  tensor_view view{base + dice.below(200), dice.below(2) == 0 ? dtype::u8 : dtype::f32};
  for (auto rank = dice.below(5); rank > 0; --rank) {
    view.shape.push_back(dice.below(30) == 0 ? 0 : 1 + dice.below(4));
    view.strides.push_back(dice.below(41) - 15);
  }
  return view;
}

} // namespace

BOOST_FIXTURE_TEST_SUITE(copy_test, seeded)

BOOST_AUTO_TEST_CASE(strided_copy_equals_a_naive_copy_and_touches_nothing_else) {
  const auto kernels = usable_kernels();
  for (int round = 0; round < 600; ++round) {
    const scoped_backend kernel{"copy", kernels[round % kernels.size()]};
    const auto type = static_cast<dtype>(1 + below(17));
    std::vector<std::int64_t> shape(below(5));
    for (auto& size : shape)
      size = below(40) == 0 ? 0 : 1 + below(&size == &shape.back() ? 100 : 6);
    if (round % 150 == 0)
      shape = {3, 100 + below(100), 100 + below(300)};
    bytes from_storage;
    bytes to_storage;
    auto from = scatter(type, shape, from_storage);
    if (!shape.empty() && below(10) == 0)
      from.strides[below(std::ssize(shape))] = 0;
    const auto to = scatter(type, shape, to_storage);
    const auto expected = after_naive_copy(to_storage, to_storage.data(), to, flatten(from));
    must(strided_copy(to, from, any_options()));
    BOOST_REQUIRE_MESSAGE(to_storage == expected,
                          "round " << round << ", shape " << format_shape(shape));
  }
}

BOOST_AUTO_TEST_CASE(a_long_run_is_split_among_threads) {
  constexpr std::int64_t size = 5'000'003;
  auto from = noise(size);
  for (const auto& name : usable_kernels()) {
    const scoped_backend kernel{"copy", name};
    bytes to(from.size());
    must(strided_copy(tensor_view::contiguous(&to[1], dtype::u8, {size}),
                      tensor_view::contiguous(from.data(), dtype::u8, {size}),
                      {0, store_mode::streaming}));
    BOOST_CHECK(std::memcmp(&to[1], from.data(), size) == 0 && to[size + 1] == std::byte{});
  }
}

BOOST_AUTO_TEST_CASE(tensors_that_do_not_match_are_refused) {
  std::array<float, 8> values{};
  const auto view = tensor_view::contiguous(values.data(), dtype::f32, {2, 4});
  const auto with = [&view](auto change) {
    auto changed = view;
    change(changed);
    return changed;
  };
  BOOST_CHECK(fails(strided_copy(must(view.slice(0, 0, 1)), view), errc::invalid_argument,
                    "[2, 4] into float32 [1, 4]"));
  BOOST_CHECK(fails(strided_copy(with([](auto& v) { v.type = dtype::i32; }), view),
                    errc::invalid_argument, "int32"));
  BOOST_CHECK(fails(strided_copy(with([](auto& v) { v.strides[0] = 0; }), view),
                    errc::invalid_argument, "broadcast"));
  BOOST_CHECK(fails(strided_copy(view, with([](auto& v) { v.data = nullptr; })),
                    errc::invalid_argument, "null"));
  BOOST_CHECK(fails(strided_copy(view, with([](auto& v) { v.strides[0] = INT64_MIN; })),
                    errc::invalid_argument, "larger"));
  BOOST_CHECK(fails(strided_copy(view, with([](auto& v) { v.device.kind = device_kind::cuda; })),
                    errc::no_capable_backend, "cuda: "));
  BOOST_CHECK(fails(view.select(0, 2), errc::invalid_argument, "outside"));
  BOOST_CHECK(view.is_contiguous() && !must(view.transpose(0, 1)).is_contiguous());
}

BOOST_AUTO_TEST_CASE(a_destination_is_refused_exactly_if_it_overlaps_itself) {
  bytes storage(8192);
  int refused = 0;
  for (int round = 0; round < 10'000; ++round) {
    const auto view = any_layout(*this, &storage[4096]);
    const bool overlaps = bytes_of(view).size() != view.bytes();
    refused += overlaps ? 1 : 0;
    BOOST_REQUIRE_MESSAGE(bool{view.validate_writable()} != overlaps,
                          format_shape(view.shape) << " by " << format_shape(view.strides));
  }
  BOOST_CHECK(refused > 1000 && refused < 9000);
}

BOOST_AUTO_TEST_CASE(tensors_are_found_to_overlap_exactly_if_they_share_a_byte) {
  bytes storage(16384);
  int overlapping = 0;
  for (int round = 0; round < 5'000; ++round) {
    std::array<tensor_view, 3> views;
    // Every other round has them take turns within a period, as layers do in a pool's pages.
    const auto period = round % 2 * 4 * (20 + below(150));
    for (auto& view : views) {
      view = any_layout(*this, &storage[4096]);
      view.shape.push_back(period == 0 ? 1 : 2 + below(2));
      view.strides.push_back(period / static_cast<std::int64_t>(size_of(view.type)));
    }
    const auto& [a, b, c] = views;
    const auto found = find_overlap(std::array{&a, &b, &c});
    overlapping += found ? 1 : 0;
    BOOST_REQUIRE_MESSAGE(found ? share_a_byte(views.at(found->first), views.at(found->second))
                                : !share_a_byte(a, b) && !share_a_byte(a, c) && !share_a_byte(b, c),
                          "round " << round);
  }
  BOOST_CHECK(overlapping > 500 && overlapping < 4500);
}

BOOST_AUTO_TEST_CASE(a_copy_within_one_buffer_works_unless_the_two_sides_overlap) {
  std::array<float, 8> values{0, 1, 2, 3, 4, 5, 6, 7};
  const auto all = tensor_view::contiguous(values.data(), dtype::f32, {4, 2});
  BOOST_CHECK(fails(strided_copy(must(all.slice(0, 1, 4)), must(all.slice(0, 0, 3))),
                    errc::invalid_argument, "overlaps the source"));
  BOOST_CHECK(
      fails(strided_copy({values.data(), dtype::f32, {2, 2}, {1, 1}}, must(all.slice(0, 2, 4))),
            errc::invalid_argument, "overlaps itself"));
  must(strided_copy(all, all));
  must(strided_copy(must(all.select(1, 0)), must(all.select(1, 1))));
  BOOST_CHECK((values == std::array<float, 8>{1, 1, 3, 3, 5, 5, 7, 7}));
}

BOOST_AUTO_TEST_CASE(checksums_depend_on_the_packed_bytes_alone) {
  const auto names = usable_kernels();
  const auto any_kernels = [&] {
    const scoped_backend kernel{"copy", names[below(std::ssize(names))]};
    return must(select_copy_kernels());
  };
  for (int round = 0; round < 300; ++round) {
    const std::vector<std::int64_t> shape{1 + below(3), 1 + below(3), 1 + below(24),
                                          below(3) == 0 ? 1 + below(100) : 32 * (1 + below(8))};
    bytes from_storage;
    bytes to_storage;
    const auto from = scatter(dtype::bf16, shape, from_storage);
    const auto to = scatter(dtype::bf16, shape, to_storage);
    std::vector<std::int64_t> pages(shape[0]);
    std::iota(pages.begin(), pages.end(), 0);
    const auto record_bytes = layout_of(from).record_bytes;
    bytes packed(from.bytes() + 64);
    auto* start = packed.data() + -reinterpret_cast<std::uintptr_t>(packed.data()) % 64;
    const auto any_split = [&] {
      packed_records records;
      for (const auto page : pages) {
        records.first_span.push_back(static_cast<std::uint32_t>(records.spans.size()));
        for (std::uint64_t at = 0; at < record_bytes; at += records.spans.back().size())
          records.spans.emplace_back(
              start + page * record_bytes + at,
              std::min<std::uint64_t>(record_bytes - at,
                                      below(2) == 0 ? record_bytes : 64 * (1 + below(40))));
      }
      return records;
    };
    const auto flat = flatten(from);
    const auto expected = after_naive_copy(to_storage, to_storage.data(), to, flat);
    const auto stored = packed_copy(copy_direction::pack, layout_of(from), pages, any_split(),
                                    any_kernels(), {}, any_options());
    const auto unpack = [&] {
      return packed_copy(copy_direction::unpack, layout_of(to), pages, any_split(), any_kernels(),
                         {}, any_options());
    };
    BOOST_REQUIRE_MESSAGE(std::equal(flat.begin(), flat.end(), start) && unpack() == stored &&
                              to_storage == expected,
                          "round " << round);
    start[below(std::ssize(flat))] ^= std::byte{4};
    BOOST_REQUIRE(unpack() != stored);
  }
}

BOOST_AUTO_TEST_CASE(heads_that_interleave_are_packed_in_order_with_the_usual_checksums) {
  const auto names = usable_kernels();
  for (int round = 0; round < 200; ++round) {
    const scoped_backend kernel{"copy", names[round % names.size()]};
    const auto kernels = must(select_copy_kernels());
    const std::vector<std::int64_t> shape{2, 1 + below(40), 2 + below(8), 32 * (1 + below(20))};
    bytes storage(2 * shape[0] * shape[1] * shape[2] * shape[3]);
    std::ranges::generate(storage, [this] { return static_cast<std::byte>(below(256)); });
    const auto from =
        must(tensor_view::contiguous(storage.data(), dtype::bf16, shape).transpose(1, 2));
    const auto layout = layout_of(from);
    bytes packed(storage.size() + 64);
    auto* start = packed.data() + -reinterpret_cast<std::uintptr_t>(packed.data()) % 64;
    const packed_records records{
        {{start, layout.record_bytes}, {start + layout.record_bytes, layout.record_bytes}}, {0, 1}};
    const auto stored = packed_copy(copy_direction::pack, layout, std::array<std::int64_t, 2>{0, 1},
                                    records, kernels, {}, any_options());
    const auto flat = flatten(from);
    BOOST_REQUIRE_MESSAGE(std::equal(flat.begin(), flat.end(), start) &&
                              stored == packed_checksums(layout, records, portable_copy_kernels),
                          "round " << round);
  }
}

BOOST_AUTO_TEST_CASE(a_stopped_copy_reports_no_checksums) {
  auto storage = noise(4096);
  bytes packed(4096);
  const auto layout =
      layout_of(tensor_view::contiguous(storage.data(), dtype::u8, {1, 1, 1, 4096}));
  const std::array<std::int64_t, 1> pages{};
  BOOST_CHECK(!packed_copy(copy_direction::pack, layout, pages, {{packed}, {0}},
                           must(select_copy_kernels()), [] { return true; }));
  BOOST_CHECK(packed == bytes(4096));
}

BOOST_AUTO_TEST_CASE(a_pool_runs_each_index_once_for_callers_at_the_same_time) {
  thread_pool pool{3};
  std::vector<std::vector<int>> counts(3, std::vector<int>(100));
  {
    std::vector<std::jthread> callers;
    callers.reserve(counts.size());
    for (auto& mine : counts)
      callers.emplace_back([&pool, &mine] {
        for (int round = 0; round < 200; ++round)
          pool.for_each(mine.size(), 3, [&mine](std::size_t index) { ++mine[index]; });
      });
  }
  BOOST_CHECK(counts == std::vector(3, std::vector<int>(100, 200)));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
