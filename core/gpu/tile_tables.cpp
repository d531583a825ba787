#include <towpath/core/gpu/tile_tables.hpp>

#include <towpath/core/fail.hpp>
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
  hash_keys keys{.initial = {{0xC2B2AE3D, 0x9E3779B185EBCA87},
                             {0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9},
                             {0x85EBCA77C2B2AE63, 0x85EBCA77},
                             {0x27D4EB2F165667C5, 0x9E3779B1}}};
  for (std::size_t stripe = 0; stripe < 16; ++stripe)
    std::memcpy(&keys.stripes[4 * stripe], &secret[stripe == 15 ? last_stripe : 8 * stripe], 64);
  std::memcpy(keys.merge, &secret[11], sizeof keys.merge);
  keys.seeded = keys.stripes[0].second ^ keys.stripes[1].first;
  return keys;
}

} // namespace

tile_tables::tile_tables(const packed_layout& layout, std::span<const std::int64_t> pages,
                         const packed_records& packed) {
  groups.reserve(layout.groups.size());
  for (const auto& each : layout.groups)
    add(each);
  records.reserve(pages.size());
  for (std::size_t at = 0; at < pages.size(); ++at) {
    const auto first = static_cast<std::uint32_t>(spans.size());
    for (std::uint64_t index = packed.first_span[at], position = 0; position < end_; ++index) {
      const auto start = address_of(packed.spans[index].data());
      const auto origin = start - position;
      position += packed.spans[index].size();
      // Only spans with something to move are kept, and those that continue another join it.
      if (packed.spans[index].empty() || position <= groups.front().packed_offset)
        continue;
      alignment_bits_ |= origin | (position < end_ ? position : 0);
      if (spans.size() > first && spans.back().origin == origin)
        spans.back().end = position;
      else
        spans.push_back({origin, position});
    }
    records.push_back({pages[at], first, static_cast<std::uint32_t>(spans.size()) - first});
  }
}

void tile_tables::add(const tile_group& group) {
  const auto row_bytes = group.columns * group.element_bytes;
  const bool dense = group.columns == 1 || group.column_stride == group.element_bytes;
  const auto tile_bytes = static_cast<std::uint32_t>(group.tile_bytes());
  const auto& entry = groups.emplace_back(
      tile_entry{address_of(group.data), group.page_stride, group.tile_stride, group.row_stride,
                 dense ? 0 : group.column_stride, group.packed_offset, bytes_, tile_bytes,
                 row_bytes, dense ? row_bytes : group.element_bytes, group.first_checksum, items_,
                 static_cast<std::uint32_t>(divide_up(tile_bytes, tile_job::item_bytes))});
  items_ += group.tiles * entry.items_per_tile;
  bytes_ += group.tiles * group.tile_bytes();
  end_ = group.packed_offset + group.tiles * group.tile_bytes();
  // The stride of an axis of one is arbitrary.
  alignment_bits_ |= entry.data | entry.page_stride | entry.run_stride | entry.run_bytes |
                     entry.packed_offset | (group.tiles > 1 ? entry.tile_stride : 0) |
                     (group.rows > 1 ? entry.row_stride : 0);
  whole_chunks_ = whole_chunks_ && tile_bytes % checksum_chunk == 0;
}

std::uint32_t tile_tables::unit() const {
  return 1U << std::countr_zero(alignment_bits_);
}

std::uint32_t tile_tables::items_before(std::uint32_t group) const {
  return group < groups.size() ? groups[group].first_item : items_;
}

std::uint64_t tile_tables::bytes_before(std::uint32_t group) const {
  return group < groups.size() ? groups[group].dense_offset : bytes_;
}

address tile_tables::start_of(std::uint32_t record) const {
  return spans[records[record].first_span].origin + groups.front().packed_offset;
}

result<address> tile_tables::upload(lane& mine, std::size_t checksums, tile_job& work) const {
  static const auto keys = make_hash_keys();
  const std::array<std::pair<address*, std::span<const std::byte>>, 4> parts{
      {{&work.keys, std::as_bytes(std::span{&keys, 1})},
       {&work.groups, std::as_bytes(std::span{groups})},
       {&work.records, std::as_bytes(std::span{records})},
       {&work.spans, std::as_bytes(std::span{spans})}}};
  const auto zeros = round_up(checksums * sizeof(std::uint64_t), sizeof(two_words));
  auto size = zeros;
  for (const auto& [field, bytes] : parts)
    *field = std::exchange(size, size + round_up(bytes.size(), sizeof(two_words)));
  TOWPATH_TRY(here, mine.table.of_size(size));
  TOWPATH_TRY(there, mine.table_copy.of_size(size));
  std::fill_n(pointer_to(here), zeros, std::byte{});
  for (const auto& [field, bytes] : parts) {
    std::copy_n(bytes.data(), bytes.size(), pointer_to(here + *field));
    *field += there;
  }
  work.checksums = checksums == 0 ? 0 : there;
  TOWPATH_CHECK(mine.background->copy(there, here, size));
  return here;
}

} // namespace towpath::gpu
