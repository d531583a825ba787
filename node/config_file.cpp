#include <towpath/node/settings.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/text_file.hpp>
#include <towpath/core/units.hpp>

#define TOML_EXCEPTIONS 0
#define TOML_ENABLE_FORMATTERS 0
#include <toml++/toml.h>

namespace towpath {
namespace {

constexpr std::uint64_t max_config_bytes = mib;

// The parser follows dotted keys by recursion, with no limit of its own.
constexpr std::ptrdiff_t max_dots_a_line = 1000;

result<std::string> text_of(const toml::node& value) {
  if (const auto* text = value.as_string())
    return text->get();
  if (const auto* number = value.as_integer())
    return number->flags() == toml::value_flags::format_as_octal
               ? fmt::format("0o{:o}", number->get())
               : std::to_string(number->get());
  if (const auto* number = value.as_floating_point())
    return fmt::format("{}", number->get());
  return fail(errc::invalid_argument, "must be a string or a number");
}

error unknown_key(std::string_view key, const toml::node& value) {
  std::vector<std::string> known;
  for (const auto& each : all_settings())
    known.emplace_back(each.key);
  if (value.is_table())
    return fail(
        errc::invalid_argument, "unknown table {}; keys go at the top level, and the nearest is {}",
        quote(key),
        quote(nearest(value.as_table()->empty() ? key : value.as_table()->begin()->first.str(),
                      known)));
  return fail(errc::invalid_argument, "unknown key {}; did you mean {}?", quote(key),
              quote(nearest(key, known)));
}

status apply_key(serve_settings& into, std::string_view key, const toml::node& value) {
  const auto settings = all_settings();
  const auto found = std::ranges::find(settings, key, &setting::key);
  if (found == settings.end())
    return unknown_key(key, value);
  const auto text = text_of(value);
  const auto applied = text ? found->apply(into, *text) : status{text.error()};
  return applied ? applied : about(key, applied.error());
}

status check_nesting(std::string_view text, const std::string& path) {
  std::ptrdiff_t dots = 0;
  std::size_t line = 1;
  for (const char letter : text) {
    line += letter == '\n' ? 1 : 0;
    dots = letter == '\n' ? 0 : dots + (letter == '.' ? 1 : 0);
    if (dots > max_dots_a_line)
      return fail(errc::invalid_argument, "{}:{}: the line has over {} dots", path, line,
                  max_dots_a_line);
  }
  return {};
}

} // namespace

status apply_config_file(serve_settings& into, const std::string& path) {
  TOWPATH_TRY(text, read_text_file(path, max_config_bytes));
  TOWPATH_CHECK(check_nesting(text, path));
  const auto parsed = toml::parse(std::string_view{text});
  if (!parsed)
    return fail(errc::invalid_argument,
                "{}:{}: not valid TOML: {}; text and sizes need quotes, like memory = \"4GiB\"",
                path, parsed.error().source().begin.line, parsed.error().description());
  for (const auto& [key, value] : parsed.table())
    if (const auto applied = apply_key(into, key.str(), value); !applied)
      return about(fmt::format("{}:{}", path, key.source().begin.line), applied.error());
  return {};
}

} // namespace towpath
