#include <towpath/transports/relay_metadata.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/tensor_view.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/transports/net/address.hpp>
#include <towpath/transports/relay_limits.hpp>

#include <algorithm>
#include <array>

namespace towpath {
namespace {

constexpr std::string_view prefix = "towpath1:";
constexpr std::size_t max_text_bytes = 2 << 20;

// Every put and get passes through its metadata's text, so digits are looked up in tables. The
// conversions of libsodium take the same time for all input, and several times as long.
constexpr std::string_view hex_digits = "0123456789abcdef";
constexpr std::uint8_t no_digit = 16;
constexpr auto digit_values = [] {
  std::array<std::uint8_t, 256> values{};
  values.fill(no_digit);
  for (std::uint8_t value = 0; value < no_digit; ++value)
    values[hex_digits[value]] = values["0123456789ABCDEF"[value]] = value;
  return values;
}();

error malformed(std::string_view cause) {
  return fail(errc::invalid_argument, "the metadata is malformed: {}", cause);
}

result<byte_buffer> from_hex(std::string_view digits) {
  byte_buffer bytes(digits.size() / 2);
  unsigned seen = 0;
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    const unsigned high = digit_values[static_cast<unsigned char>(digits[2 * at])];
    const unsigned low = digit_values[static_cast<unsigned char>(digits[2 * at + 1])];
    seen |= high | low;
    bytes[at] = static_cast<std::byte>(high << 4U | low);
  }
  if (digits.size() % 2 != 0 || seen >= no_digit)
    return malformed("it is not hexadecimal");
  return bytes;
}

} // namespace

std::uint64_t tensor_description::bytes() const {
  std::uint64_t total = size_of(type);
  for (const auto size : shape)
    total *= static_cast<std::uint64_t>(size);
  return total;
}

std::uint64_t relay_metadata::bytes() const {
  std::uint64_t total = 0;
  for (const auto& each : tensors)
    total += each.bytes();
  return total;
}

std::string relay_metadata::serialize() const {
  wire_writer write;
  write(address, sender, put, secret, static_cast<std::uint32_t>(tensors.size()));
  for (const auto& each : tensors)
    write(each.type, each.shape);
  auto bytes = write.take();
  const auto checksum = checksum_of(bytes);
  const auto tail = std::as_bytes(std::span{&checksum, 1});
  bytes.insert(bytes.end(), tail.begin(), tail.end());
  std::string text(prefix.size() + 2 * bytes.size(), '\0');
  auto* next = text.data() + prefix.copy(text.data(), prefix.size());
  for (const auto byte : bytes) {
    *next++ = hex_digits[static_cast<std::size_t>(byte >> 4U)];
    *next++ = hex_digits[static_cast<std::size_t>(byte & std::byte{15})];
  }
  return text;
}

result<relay_metadata> relay_metadata::parse(std::string_view text) {
  if (!text.starts_with(prefix) || text.size() > max_text_bytes)
    return malformed("it is not from a Towpath relay of metadata version 1");
  TOWPATH_TRY(bytes, from_hex(text.substr(prefix.size())));
  wire_reader read{bytes};
  relay_metadata parsed;
  std::uint32_t count = 0;
  read(parsed.address, parsed.sender, parsed.put, parsed.secret, count);
  parsed.tensors.resize(std::min<std::size_t>(count, detail::relay::max_tensors));
  for (auto& each : parsed.tensors)
    read(each.type, each.shape);
  std::uint64_t checksum = 0;
  read(checksum);
  if (!read.complete() ||
      checksum != checksum_of(std::span{bytes}.first(bytes.size() - sizeof checksum)))
    return malformed("it was cut short or altered");
  const auto sound = [&bytes](const tensor_description& each) {
    return bool{tensor_view::contiguous(bytes.data(), each.type, each.shape).validate()};
  };
  if (!parse_address(parsed.address) || count != parsed.tensors.size() ||
      !std::ranges::all_of(parsed.tensors, sound))
    return malformed("it has an impossible address or tensor");
  return parsed;
}

} // namespace towpath
