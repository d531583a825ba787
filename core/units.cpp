#include <towpath/core/units.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <array>
#include <charconv>
#include <cmath>
#include <optional>

namespace towpath {
namespace {

struct quantity {
  double number;
  std::string unit;
};

std::optional<quantity> split_quantity(std::string_view text) {
  text = trim(text);
  const auto digits = text.substr(0, text.find_first_not_of("0123456789."));
  double number = 0;
  const auto [end, failure] = std::from_chars(digits.begin(), digits.end(), number);
  if (failure != std::errc{} || end != digits.end())
    return std::nullopt;
  return quantity{number, lower_case(trim(text.substr(digits.size())))};
}

std::optional<double> bytes_in(std::string_view unit) {
  if (unit.empty() || unit == "b")
    return 1;
  const auto position = std::string_view{"kmgtp"}.find(unit[0]);
  const auto rest = unit.substr(1);
  if (position == std::string_view::npos ||
      !(rest.empty() || rest == "b" || rest == "i" || rest == "ib"))
    return std::nullopt;
  return std::pow(rest == "b" ? 1000.0 : 1024.0, position + 1);
}

std::optional<double> seconds_in(std::string_view unit) {
  constexpr std::array<std::pair<std::string_view, double>, 7> units{
      {{"ms", 1e-3}, {"", 1}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}, {"d", 86400}}};
  for (const auto& [name, seconds] : units)
    if (name == unit)
      return seconds;
  return std::nullopt;
}

} // namespace

result<std::uint64_t> parse_size(std::string_view text) {
  const auto parts = split_quantity(text);
  const auto scale = parts ? bytes_in(parts->unit) : std::nullopt;
  if (!scale)
    return fail(errc::invalid_argument, "{} is not a size; write it like 512MiB, 4GB or 4g",
                quote(text));
  const auto bytes = parts->number * *scale;
  // Beyond this a double would lose single bytes.
  if (bytes > 0x1p53)
    return fail(errc::invalid_argument, "{} is more than the limit of 8 PiB", quote(text));
  return static_cast<std::uint64_t>(std::llround(bytes));
}

result<duration> parse_duration(std::string_view text) {
  const auto parts = split_quantity(text);
  const auto scale = parts ? seconds_in(parts->unit) : std::nullopt;
  if (!scale)
    return fail(errc::invalid_argument, "{} is not a time; write it like 250ms, 3s or 2h",
                quote(text));
  const std::chrono::duration<double> seconds{parts->number * *scale};
  if (seconds > std::chrono::hours{24 * 3650})
    return fail(errc::invalid_argument, "{} is more than the limit of 3650d", quote(text));
  return std::chrono::round<duration>(seconds);
}

result<std::uint64_t> parse_count(std::string_view text, std::uint64_t least, std::uint64_t most) {
  std::string digits{trim(text)};
  std::erase(digits, '_');
  std::uint64_t count = 0;
  const auto* last = digits.data() + digits.size();
  const auto [end, failure] = std::from_chars(digits.data(), last, count);
  if (failure != std::errc{} || end != last || count < least || count > most)
    return fail(errc::invalid_argument, "{} is not a whole number from {} to {}", quote(text),
                least, most);
  return count;
}

std::string format_size(std::uint64_t bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; amount >= 1024; ++unit)
    amount /= 1024;
  return fmt::format("{:.4g} {}", amount, units.at(unit));
}

std::string format_duration(duration time) {
  const auto seconds = std::chrono::duration<double>{time}.count();
  return seconds < 1 ? fmt::format("{:.4g} ms", seconds * 1e3)
                     : fmt::format("{:.8g} s", std::round(seconds * 1e3) / 1e3);
}

} // namespace towpath
