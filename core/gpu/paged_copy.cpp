#include <towpath/core/gpu/paged_copy.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>
#include <bit>

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

namespace towpath::gpu {
namespace {

static_assert(tile_job::chunk_bytes == checksum_chunk);

hash_keys make_hash_keys() {
  std::array<unsigned char, XXH3_SECRET_DEFAULT_SIZE> secret{};
  XXH3_generateSecret_fromSeed(secret.data(), 0);
  // The offsets are XXH3's: 8 more for each stripe of 64 bytes, and odd ones for the rest.
  constexpr std::size_t last_stripe = 121;
  hash_keys keys{};
  for (std::size_t stripe = 0; stripe < 16; ++stripe)
    std::memcpy(&keys.stripes[4 * stripe], &secret[stripe == 15 ? last_stripe : 8 * stripe], 64);
  std::memcpy(keys.merge, &secret[11], sizeof keys.merge);
  keys.seeded = keys.stripes[0].second ^ keys.stripes[1].first;
  return keys;
}

/// A call, as the kernel reads it.
struct tile_tables {
  tile_tables(const packed_layout& layout, std::span<const std::int64_t> pages,
              const packed_records& packed) {
    for (const auto& each : layout.groups)
      add(each);
    first_chunks.push_back(chunks);
    for (std::size_t at = 0; at < pages.size(); ++at)
      records.push_back({pages[at], packed.first_span[at]});
    for (const auto& each : packed.spans) {
      spans.push_back({address_of(each.data()), each.size()});
      alignment_bits |= spans.back().data | each.size();
    }
  }

  void add(const tile_group& group) {
    const auto row_bytes = group.columns * group.element_bytes;
    const bool dense = group.columns == 1 || group.column_stride == group.element_bytes;
    const auto tile_bytes = static_cast<std::uint32_t>(group.tile_bytes());
    const auto& entry = groups.emplace_back(
        tile_entry{address_of(group.data), group.page_stride, group.tile_stride, group.row_stride,
                   dense ? 0 : group.column_stride, group.packed_offset, tile_bytes, row_bytes,
                   dense ? row_bytes : group.element_bytes, group.first_checksum, chunks,
                   static_cast<std::uint32_t>(divide_up(tile_bytes, checksum_chunk))});
    first_chunks.push_back(std::exchange(chunks, chunks + group.tiles * entry.chunks_per_tile));
    // The stride of an axis of one is arbitrary.
    alignment_bits |= entry.data | entry.page_stride | entry.run_stride | entry.run_bytes |
                      entry.packed_offset | (group.tiles > 1 ? entry.tile_stride : 0) |
                      (group.rows > 1 ? entry.row_stride : 0);
    whole_chunks = whole_chunks && tile_bytes % checksum_chunk == 0;
  }

  std::uint32_t unit() const { return 1U << std::countr_zero(alignment_bits); }
  bool can_hash() const { return whole_chunks && unit() == sizeof(two_words); }

  std::vector<tile_entry> groups;
  std::vector<record_entry> records;
  std::vector<span_entry> spans;
  /// Of each group, and then their count.
  std::vector<std::uint32_t> first_chunks;
  std::uint32_t chunks = 0;
  std::uint64_t alignment_bits = sizeof(two_words);
  bool whole_chunks = true;
};

/// Sends the tables to the GPU in one copy, and points `work` at them. The checksums come first.
result<address> queue_tables(lane& mine, const tile_tables& tables,
                             std::span<const std::uint64_t> zeros, tile_job& work) {
  static const auto keys = make_hash_keys();
  const std::array<std::pair<address*, std::span<const std::byte>>, 5> parts{
      {{&work.checksums, std::as_bytes(zeros)},
       {&work.keys, std::as_bytes(std::span{&keys, 1})},
       {&work.groups, std::as_bytes(std::span{tables.groups})},
       {&work.records, std::as_bytes(std::span{tables.records})},
       {&work.spans, std::as_bytes(std::span{tables.spans})}}};
  std::size_t size = 0;
  for (const auto& [field, bytes] : parts)
    *field = std::exchange(size, size + round_up(bytes.size(), sizeof(two_words)));
  TOWPATH_TRY(here, mine.table.of_size(size));
  TOWPATH_TRY(there, mine.table_copy.of_size(size));
  for (const auto& [field, bytes] : parts) {
    std::copy_n(bytes.data(), bytes.size(), pointer_to(here + *field));
    *field += there;
  }
  TOWPATH_CHECK(mine.queue->copy(there, here, size));
  return here;
}

status run_stages(lane& mine, const tile_tables& tables, tile_job work,
                  const paged_copy_options& options) {
  if (options.stage_ends.empty())
    return mine.queue->launch(work);
  std::vector<std::shared_ptr<event>> stages;
  std::uint32_t begin = 0;
  for (const auto end : options.stage_ends) {
    work.first_chunk = tables.first_chunks[std::exchange(begin, end)];
    work.chunks = tables.first_chunks[end] - work.first_chunk;
    TOWPATH_CHECK(mine.queue->launch(work));
    TOWPATH_TRY(moved, mine.queue->record());
    stages.push_back(moved);
  }
  for (std::size_t stage = 0; stage < stages.size() && options.on_stage; ++stage) {
    TOWPATH_CHECK(stages[stage]->wait());
    options.on_stage(stage);
  }
  return {};
}

} // namespace

bool hashes_on_gpu(const packed_layout& layout) {
  return tile_tables{layout, {}, {}}.can_hash();
}

result<std::vector<std::uint64_t>>
paged_copy(lane& mine, copy_direction direction, const packed_layout& layout,
           std::span<const std::int64_t> pages, const packed_records& records,
           const copy_kernels& kernels, const paged_copy_options& options) {
  const tile_tables tables{layout, pages, records};
  const bool hashes = options.checksums && tables.can_hash();
  std::vector<std::uint64_t> checksums(hashes ? pages.size() * layout.checksums : 0);
  const auto checksum_bytes = std::span{checksums}.size_bytes();
  tile_job work{.group_count = static_cast<std::uint32_t>(tables.groups.size()),
                .record_count = static_cast<std::uint32_t>(pages.size()),
                .chunks = tables.chunks,
                .unit = tables.unit(),
                .pack = direction == copy_direction::pack,
                .checksums_per_record = layout.checksums};
  const auto table = queue_tables(mine, tables, checksums, work);
  work.checksums = hashes ? work.checksums : 0;
  auto outcome = table ? run_stages(mine, tables, work, options) : table.error();
  if (outcome && checksum_bytes != 0)
    outcome = mine.queue->copy(*table, work.checksums, checksum_bytes);
  TOWPATH_CHECK(mine.finish(outcome));
  if (options.checksums && !hashes)
    return packed_checksums(layout, records, kernels);
  std::copy_n(reinterpret_cast<const std::uint64_t*>(pointer_to(*table)), checksums.size(),
              checksums.begin());
  return checksums;
}

} // namespace towpath::gpu
