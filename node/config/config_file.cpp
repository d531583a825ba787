#include <towpath/node/config/settings.hpp>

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
constexpr std::ptrdiff_t max_dots_per_line = 1000;

result<std::string> text_of(const toml::node& value, bool is_switch) {
  if (const auto* text = value.as_string())
    return text->get();
  if (const auto* number = value.as_integer())
    return number->flags() == toml::value_flags::format_as_octal
               ? fmt::format("0o{:o}", number->get())
               : std::to_string(number->get());
  if (const auto* number = value.as_floating_point())
    return fmt::format("{}", number->get());
  if (const auto* flag = value.as_boolean(); flag != nullptr && is_switch)
    return std::string{flag->get() ? "true" : "false"};
  return fail(errc::invalid_argument, "must be a string or a number");
}

result<std::vector<std::string>> texts_of(const toml::node& value, const setting& target) {
  std::vector<const toml::node*> items{&value};
  if (const auto* list = value.as_array(); list != nullptr && target.parse_list != nullptr) {
    items.clear();
    for (const auto& item : *list)
      items.push_back(&item);
  }
  std::vector<std::string> texts;
  for (const auto* item : items) {
    TOWPATH_TRY(text, text_of(*item, target.value_name == "BOOL"));
    texts.push_back(std::move(text));
  }
  return texts;
}

error unknown_table(std::string_view key, const toml::table& table) {
  const auto first = std::string{table.empty() ? "" : table.begin()->first.str()};
  const auto joined = fmt::format("{}_{}", key, first);
  return fail(errc::invalid_argument, "unknown table {}; keys go at the top level, like {}",
              quote(key),
              quote(find_setting(joined)  ? joined
                    : find_setting(first) ? first
                                          : "memory"));
}

status apply_key(serve_settings& into, std::string_view key, const toml::node& value) {
  if (const auto* table = value.as_table())
    return unknown_table(key, *table);
  TOWPATH_TRY(found, find_setting(key));
  const auto text = texts_of(value, *found);
  const auto applied = text ? found->apply(into, *text) : status{text.error()};
  return applied ? applied : about(key, applied.error());
}

status check_nesting(std::string_view text, const std::string& path) {
  std::ptrdiff_t dots = 0;
  std::size_t line = 1;
  for (const char letter : text) {
    line += letter == '\n' ? 1 : 0;
    dots = letter == '\n' ? 0 : dots + (letter == '.' ? 1 : 0);
    if (dots > max_dots_per_line)
      return fail(errc::invalid_argument, "{}:{}: the line has over {} dots", path, line,
                  max_dots_per_line);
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
