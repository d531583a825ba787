#include <towpath/kv/tiers/object_format.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/kv/limits.hpp>
#include <towpath/kv/protocol.hpp>

#include <fmt/format.h>

#include <charconv>

namespace towpath::kv {
namespace {

constexpr std::size_t checksum_bytes = 8;

// All but the elements of its three strings and its list.
constexpr std::size_t fixed_header_bytes = 72;

template <class Visitor, class Header>
void visit_fields(Visitor& visit, Header& h) {
  visit(h.key, h.data_checksum, h.space.block_bytes, h.space.model, h.space.revision,
        h.space.tenant, h.cell_checksums);
}

/// Takes at most `digits` from `text`. What is wrong with them shows when the name is written
/// again.
template <class Number>
void take_number(std::string_view& text, Number& number, std::size_t digits, int base) {
  const auto part = text.substr(0, digits);
  std::from_chars(part.begin(), part.end(), number, base);
  text.remove_prefix(part.size());
}

} // namespace

std::string object_name::to_string() const {
  return fmt::format("{:016x}-{:02x}-{:02x}-{}", space_digest, fmt::join(key.bytes, ""),
                     fmt::join(parent.bytes, ""), written_at.time_since_epoch().count());
}

std::optional<object_name> object_name::parse(std::string_view text) {
  object_name name;
  auto rest = text;
  const auto skip_separator = [&rest] { rest.remove_prefix(rest.empty() ? 0 : 1); };
  take_number(rest, name.space_digest, 16, 16);
  for (auto* key : {&name.key, &name.parent}) {
    skip_separator();
    for (auto& byte : key->bytes)
      take_number(rest, byte, 2, 16);
  }
  skip_separator();
  std::int64_t written_ms = 0;
  take_number(rest, written_ms, rest.size(), 10);
  name.written_at = wall_time{std::chrono::milliseconds{written_ms}};
  return written_ms >= 0 && name.to_string() == text ? std::optional{name} : std::nullopt;
}

std::uint64_t digest_of(const block_space& space) {
  wire_writer write;
  write(space.block_bytes, space.cells, space.model, space.revision, space.tenant);
  return checksum_of(write.take());
}

std::size_t object_header_bytes(const block_space& space) {
  return fixed_header_bytes + space.model.size() + space.revision.size() + space.tenant.size() +
         space.cells * sizeof(std::uint64_t);
}

std::size_t max_object_header_bytes() {
  return fixed_header_bytes + 3 * max_name_bytes + max_cells * sizeof(std::uint64_t);
}

byte_buffer encode_object_header(const object_header& header) {
  wire_writer write;
  write(std::uint64_t{0});
  visit_fields(write, header);
  auto bytes = write.take();
  const auto checksum = checksum_of(std::span{bytes}.subspan(checksum_bytes));
  std::memcpy(bytes.data(), &checksum, checksum_bytes);
  return bytes;
}

std::optional<object_header> decode_object_header(std::span<const std::byte> bytes) {
  std::uint64_t checksum = 0;
  object_header header;
  wire_reader read{bytes};
  read(checksum);
  visit_fields(read, header);
  header.space.cells = static_cast<std::uint32_t>(header.cell_checksums.size());
  if (!read.ok() || !is_valid(header.space) ||
      checksum !=
          checksum_of(bytes.first(object_header_bytes(header.space)).subspan(checksum_bytes)))
    return std::nullopt;
  return header;
}

} // namespace towpath::kv
