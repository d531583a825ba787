// The kernels' arithmetic, against the CPU's copies.

#include <support/gpus.hpp>
#include <support/random_tensors.hpp>

#include <towpath/core/gpu/paged_copy.hpp>
#include <towpath/core/gpu/range_copy.hpp>

#include <algorithm>

namespace towpath::test {
namespace {

struct gpu_and_seed : with_gpu, seeded {};

/// For [pages, heads, tokens, size], in groups of one or two heads with gaps between them.
packed_layout layout_of(const tensor_view& tensor) {
  const auto element = static_cast<std::uint32_t>(size_of(tensor.type));
  packed_layout layout{.checksums = static_cast<std::uint32_t>(tensor.shape[1])};
  for (std::uint32_t head = 0; head < layout.checksums;) {
    const auto& group = layout.groups.emplace_back(
        tile_group{static_cast<std::byte*>(tensor.data) + head * tensor.strides[1] * element,
                   tensor.strides[0] * element, std::min(layout.checksums - head, 1 + head % 2),
                   tensor.strides[1] * element, static_cast<std::uint32_t>(tensor.shape[2]),
                   tensor.strides[2] * element, static_cast<std::uint32_t>(tensor.shape[3]),
                   tensor.strides[3] * element, element, layout.record_bytes + 64, head});
    layout.record_bytes = group.packed_offset + group.tiles * group.tile_bytes();
    head += group.tiles;
  }
  return layout;
}

} // namespace

BOOST_FIXTURE_TEST_SUITE(gpu_copy_test, gpu_and_seed)

BOOST_AUTO_TEST_CASE(any_strides_copy_as_on_the_cpu) {
  constexpr std::array types{dtype::u8, dtype::bf16, dtype::f32, dtype::f64, dtype::complex128};
  for (int round = 0; round < 400; ++round) {
    std::vector<std::int64_t> shape(below(5));
    for (auto& size : shape)
      size = below(3) == 0 ? 16 : below(9);
    const auto type = types[below(types.size())];
    bytes from_storage;
    bytes to_storage;
    const auto from = scatter(type, shape, from_storage);
    const auto to = scatter(type, shape, to_storage);
    const auto expected = after_naive_copy(to_storage, to_storage.data(), to, flatten(from));
    const gpu_mirror source{*way, from_storage};
    const gpu_mirror destination{*way, to_storage};
    must(strided_copy(round % 3 == 0 ? to : destination.of(to),
                      round % 3 == 1 ? from : source.of(from)));
    if (round % 3 != 0)
      destination.fetch();
    BOOST_REQUIRE_MESSAGE(to_storage == expected, "round " << round);
  }
}

BOOST_AUTO_TEST_CASE(a_tensor_of_several_pieces_is_staged_both_ways) {
  const std::vector<std::int64_t> shape{1100, 1031};
  auto original = noise(8 * shape[0] * shape[1]);
  bytes back(original.size());
  const gpu_mirror middle{*way, back};
  const auto flat = [&](bytes& storage) {
    return tensor_view::contiguous(storage.data(), dtype::u64, shape);
  };
  const auto on_gpu = middle.of({back.data(), dtype::u64, shape, {1, shape[0]}});
  must(strided_copy(on_gpu, flat(original)));
  must(strided_copy(flat(back), on_gpu));
  BOOST_CHECK(back == original);
}

BOOST_AUTO_TEST_CASE(pages_are_packed_and_unpacked_with_the_cpus_bytes_and_checksums) {
  const auto kernels = must(select_copy_kernels());
  const auto mine = must(way->take_lane());
  int hashed_on_gpu = 0;
  for (int round = 0; round < 300; ++round) {
    const bool whole_chunks = below(3) != 0;
    const std::vector<std::int64_t> shape{1 + below(3), 1 + below(4),
                                          whole_chunks ? 8 * (1 + below(3)) : 1 + below(24),
                                          whole_chunks ? 64 * (1 + below(3)) : 1 + below(100)};
    bytes storage;
    const auto tensor = scatter(dtype::bf16, shape, storage);
    const gpu_mirror mirror{*way, storage};
    const auto layout = layout_of(mirror.of(tensor));
    hashed_on_gpu += gpu::hashes_on_gpu(layout) ? 1 : 0;
    std::vector<std::int64_t> pages(shape[0]);
    std::iota(pages.rbegin(), pages.rend(), 0);

    const auto stride = (layout.record_bytes + 63) / 64 * 64;
    auto expected = noise(stride * pages.size());
    auto* pinned = gpu::pointer_to(must(mine->staging.of_size(expected.size())));
    std::ranges::copy(expected, pinned);
    const auto records_at = [&](std::byte* start) {
      packed_records records;
      for (std::size_t record = 0; record < pages.size(); ++record) {
        records.first_span.push_back(static_cast<std::uint32_t>(records.spans.size()));
        for (std::uint64_t at = 0; at < stride; at += records.spans.back().size())
          records.spans.emplace_back(start + record * stride + at,
                                     std::min<std::uint64_t>(stride - at, 64 * (1 + below(60))));
      }
      return records;
    };
    const auto direction = below(2) == 0 ? copy_direction::pack : copy_direction::unpack;
    const auto checksums =
        packed_copy(direction, layout_of(tensor), pages, records_at(expected.data()), kernels, {});
    const auto cpus_tensor = storage;
    const std::array<std::uint32_t, 3> ends{1, 1, static_cast<std::uint32_t>(layout.groups.size())};
    const auto stages = std::span{ends}.first(below(2) * ends.size());
    BOOST_REQUIRE(must(gpu::paged_copy(*mine, direction, layout, pages, records_at(pinned), kernels,
                                       {stages})) == checksums);
    mirror.fetch();
    BOOST_REQUIRE(storage == cpus_tensor && std::equal(expected.begin(), expected.end(), pinned));
  }
  BOOST_TEST(hashed_on_gpu > 20);
}

BOOST_AUTO_TEST_CASE(a_copy_comes_after_the_work_on_the_callers_stream) {
  std::vector<std::uint32_t> values(1000);
  const gpu_mirror mirror{*way, values};
  const auto callers = must(way->hardware().make_stream());
  auto source = mirror.of(tensor_view::contiguous(values.data(), dtype::u32, {1000}));
  source.stream = callers->handle();
  for (std::uint32_t round = 1; round < 50; ++round) {
    std::ranges::fill(values, round);
    mirror.update_on(*callers);
    std::vector<std::uint32_t> got(1000);
    must(strided_copy(tensor_view::contiguous(got.data(), dtype::u32, {1000}), source));
    BOOST_REQUIRE(got == values);
  }
}

BOOST_AUTO_TEST_CASE(a_copy_that_fails_leaves_no_work_behind, TOWPATH_ON_THE_DOUBLE) {
  bytes values(9 << 20);
  const gpu_mirror mirror{*way, values};
  const auto view = tensor_view::contiguous(values.data(), dtype::u8, {std::ssize(values)});
  auto on_second = mirror.of(view);
  on_second.device.index = 1;
  must(strided_copy(on_second, mirror.of(view)));
  gpus->set({.error = 0.1});
  int failures = 0;
  for (int round = 0; round < 40; ++round) {
    const auto copied =
        round % 2 == 0 ? strided_copy(mirror.of(view), view) : strided_copy(view, mirror.of(view));
    failures += copied ? 0 : 1;
    BOOST_REQUIRE(copied || fails(copied, errc::io, "GPU"));
    BOOST_REQUIRE_EQUAL(gpus->count().queued, 0U);
  }
  BOOST_TEST((failures > 0 && failures < 40));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
