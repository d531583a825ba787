#include <towpath/transports/relay_metadata.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/tensor_view.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/transports/net/address.hpp>
#include <towpath/transports/relay_limits.hpp>

#include <algorithm>
#include <charconv>

namespace towpath {
namespace {

constexpr std::string_view prefix = "towpath1:";
constexpr std::size_t max_text_bytes = 2 << 20;

error malformed(std::string_view cause) {
  return fail(errc::invalid_argument, "the metadata is malformed: {}", cause);
}

result<byte_buffer> from_hex(std::string_view digits) {
  byte_buffer bytes(digits.size() / 2);
  bool sound = digits.size() % 2 == 0;
  for (std::size_t at = 0; sound && at < bytes.size(); ++at) {
    const auto pair = digits.substr(2 * at, 2);
    std::uint8_t value = 0;
    sound = std::from_chars(pair.begin(), pair.end(), value, 16).ptr == pair.end();
    bytes[at] = std::byte{value};
  }
  return sound ? result<byte_buffer>{std::move(bytes)} : malformed("it is not hexadecimal");
}

} // namespace

std::uint64_t relay_metadata::bytes() const {
  std::uint64_t total = 0;
  for (const auto& each : tensors)
    total += tensor_view{.type = each.type, .shape = each.shape}.bytes();
  return total;
}

std::string relay_metadata::serialize() const {
  wire_writer write;
  write(address, sender, put, secret, static_cast<std::uint32_t>(tensors.size()));
  for (const auto& each : tensors)
    write(each.type, each.shape);
  auto bytes = write.take();
  const auto checksum = checksum_of(bytes);
  std::ranges::copy(std::as_bytes(std::span{&checksum, 1}), std::back_inserter(bytes));
  std::string text{prefix};
  for (const auto byte : bytes)
    for (const auto digit : {byte >> 4U, byte & std::byte{15}})
      text += "0123456789abcdef"[static_cast<int>(digit)];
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
