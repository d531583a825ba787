// Recovers a pool file made of any bytes, and then uses it. What recovery keeps must fit the file,
// must not overlap, and must come back unchanged from a second recovery.

#include "../../simulator/memory_file.hpp"

#include <towpath/core/checksum.hpp>
#include <towpath/kv/tiers/disk/block_file.hpp>
#include <towpath/kv/tiers/object_format.hpp>

#include <algorithm>
#include <cstdlib>

namespace towpath::kv {
namespace {

using disk::block_file;

constexpr std::uint64_t file_pages = 24;

void require(bool holds) {
  if (!holds)
    std::abort();
}

/// A checksum would stop the fuzzer, so it edits sound headers, which are then signed again.
void plant_header(wire_reader& read, byte_buffer& file) {
  std::array<std::uint8_t, 8> choice{};
  read(choice);
  const auto [page, slot, sequence, first, count, second, edited, value] = choice;
  disk::block_header header{.sequence = sequence,
                            .space = {"m", "", "", (count % 4 + 1U) * page_size, 1},
                            .cell_checksums = {2},
                            .runs = {{first % 32U, 1}}};
  if (count % 4 != 0)
    header.runs.push_back({second % 32U, count % 4U});
  const auto position = page % file_pages * page_size + slot * disk::header_alignment;
  auto bytes = encode_header(header, position);
  if (edited < bytes.size())
    bytes[edited] = std::byte{value};
  const auto checksum = checksum_of(std::span{bytes}.subspan(8), position);
  std::memcpy(bytes.data(), &checksum, sizeof checksum);
  std::ranges::copy(bytes, &file[position]);
}

/// Returns the headers' positions.
std::set<std::uint64_t> check(const std::vector<block_file::found_header>& found,
                              std::uint64_t pages, std::set<std::uint64_t>& used) {
  std::set<std::uint64_t> positions;
  used = {0, 1};
  for (const auto& each : found) {
    positions.insert(each.position);
    used.insert(each.position / page_size);
  }
  for (const auto& each : found)
    for (const auto& run : each.header.runs)
      for (std::uint64_t page = run.first; page < std::uint64_t{run.first} + run.count; ++page)
        require(page < pages && used.insert(page).second);
  return positions;
}

void recover(std::span<const std::byte> input) {
  wire_reader read{input};
  std::array<std::uint8_t, 4> map{};
  std::uint16_t cut = 0;
  std::uint8_t pages = 0;
  read(map, cut, pages);
  pages %= 2 * file_pages;
  const auto contents = std::make_shared<simulator::file_contents>();
  auto& file = contents->bytes;
  file.resize(file_pages * page_size);
  std::memcpy(&file[page_size], map.data(), map.size());
  std::ranges::copy(input.first(std::min(input.size(), page_size)), &file[2 * page_size]);
  while (read.ok())
    plant_header(read, file);
  file.resize(file.size() - cut);

  const auto open = [&] {
    return std::make_unique<block_file>(std::make_unique<simulator::memory_file>(contents),
                                        pages * page_size);
  };
  const auto pool = open();
  std::set<std::uint64_t> used;
  const auto positions = check(pool->recover(), pages, used);
  require(static_cast<bool>(pool->sync(false)));
  require(check(open()->recover(), pages, used) == positions);
  while (const auto room = pool->reserve({"m", "", "", page_size, 1}))
    require(used.insert(room->runs[0].first).second);
  for (const auto position : positions)
    pool->erase(position);
  require(pool->sync(false) && open()->recover().empty());
}

} // namespace
} // namespace towpath::kv

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace towpath::kv;
  const auto bytes = std::as_bytes(std::span{data, size});
  recover(bytes);
  const std::string_view text{reinterpret_cast<const char*>(data), size};
  if (const auto name = object_name::parse(text))
    require(name->to_string() == text);
  static_cast<void>(decode_object_header(bytes));
  return 0;
}
