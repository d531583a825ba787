#include <towpath/kv/tiers/disk/disk_format.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/kv/limits.hpp>

#include <algorithm>

namespace towpath::kv::disk {
namespace {

constexpr std::array<char, 8> magic{'T', 'W', 'P', 'D', 'I', 'S', 'K', '\n'};

constexpr std::size_t checksum_bytes = 8;

// All but the elements of its three strings and two lists.
constexpr std::size_t fixed_header_bytes = 128;

template <class Visitor, class Header, class Time>
void visit_fields(Visitor& visit, Header& h, Time& written_ms) {
  visit(h.sequence, h.key, h.parent, written_ms, h.data_checksum, h.space.block_bytes,
        h.space.model, h.space.revision, h.space.tenant, h.cell_checksums, h.runs);
}

} // namespace

page_image make_label() {
  wire_writer write;
  write(magic, format_version);
  page_image label;
  std::ranges::copy(write.take(), label.bytes.begin());
  return label;
}

std::optional<std::uint32_t> version_in(std::span<const std::byte> label) {
  std::array<char, 8> found{};
  std::uint32_t version = 0;
  wire_reader read{label};
  read(found, version);
  return read.ok() && found == magic ? std::optional{version} : std::nullopt;
}

std::size_t header_bytes(const block_space& space, std::size_t runs) {
  return round_up(fixed_header_bytes + space.model.size() + space.revision.size() +
                      space.tenant.size() + space.cells * sizeof(std::uint64_t) +
                      runs * sizeof(page_run),
                  header_alignment);
}

byte_buffer encode_header(const block_header& header, std::uint64_t position) {
  const auto size = static_cast<std::uint32_t>(header_bytes(header.space, header.runs.size()));
  const std::int64_t written_ms = header.written_at.time_since_epoch().count();
  wire_writer write;
  write(std::uint64_t{0}, size);
  visit_fields(write, header, written_ms);
  auto bytes = write.take();
  bytes.resize(size);
  const auto checksum = checksum_of(std::span{bytes}.subspan(checksum_bytes), position);
  std::memcpy(bytes.data(), &checksum, checksum_bytes);
  return bytes;
}

std::optional<block_header> decode_header(std::span<const std::byte> bytes,
                                          std::uint64_t position) {
  std::uint64_t checksum = 0;
  std::uint32_t size = 0;
  wire_reader read{bytes};
  read(checksum, size);
  if (size < fixed_header_bytes || size > bytes.size() || size % header_alignment != 0 ||
      checksum != checksum_of(bytes.first(size).subspan(checksum_bytes), position))
    return std::nullopt;
  block_header header;
  std::int64_t written_ms = 0;
  visit_fields(read, header, written_ms);
  header.written_at = wall_time{std::chrono::milliseconds{written_ms}};
  auto& space = header.space;
  space.cells = static_cast<std::uint32_t>(header.cell_checksums.size());
  std::uint64_t pages = 0;
  for (const auto& run : header.runs)
    pages += run.count;
  if (!read.ok() || size != header_bytes(space, header.runs.size()) || !is_valid(space) ||
      written_ms < 0 || pages != divide_up(space.block_bytes, page_size) ||
      std::ranges::count(header.runs, 0U, &page_run::count) != 0)
    return std::nullopt;
  return header;
}

} // namespace towpath::kv::disk
