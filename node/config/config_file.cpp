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

/// Adds KEY=VALUE for each value in `node`. The keys of tables and lists are joined with dots.
status flatten(const toml::node& node, const std::string& path, const setting& target,
               std::vector<std::string>& into) {
  const auto before = into.size();
  // The keys of quotas are tenants, which may be any text.
  if (path.find('=') != std::string::npos && target.key != "quota")
    return fail(errc::invalid_argument, "the key {} has an = in it", quote(path));
  if (const auto* table = node.as_table()) {
    for (const auto& [key, value] : *table)
      TOWPATH_CHECK(flatten(value, fmt::format("{}.{}", path, key.str()), target, into));
  } else if (const auto* list = node.as_array()) {
    for (std::size_t at = 0; at < list->size(); ++at)
      TOWPATH_CHECK(flatten((*list)[at], fmt::format("{}.{}", path, at), target, into));
  } else if (const auto text = text_of(node, true)) {
    into.push_back(path + '=' + *text);
  } else {
    return about(printable(path), text.error());
  }
  return into.size() != before ? status{}
                               : fail(errc::invalid_argument, "{} is empty", quote(path));
}

result<std::vector<std::string>> assignments_in(const toml::table& table, const setting& target) {
  std::vector<std::string> items;
  for (const auto& [key, value] : table) {
    // TOML puts every line after a table's header into that table.
    if (!value.is_table() && find_setting(key.str()))
      return fail(errc::invalid_argument, "{} is a setting of the node; put it above all tables",
                  quote(key.str()));
    TOWPATH_CHECK(flatten(value, std::string{key.str()}, target, items));
  }
  return items;
}

result<std::vector<std::string>> texts_of(const toml::node& value, const setting& target) {
  if (target.is_table && value.is_table())
    return assignments_in(*value.as_table(), target);
  if (target.is_table && value.is_array_of_tables())
    return fail(errc::invalid_argument, "must be a table like [{}.NAME], not a list of tables",
                target.key);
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
  std::vector<std::string> tables;
  for (const auto& each : all_settings())
    if (each.is_table)
      tables.emplace_back(each.key);
  const auto joined = fmt::format("{}_{}", key, first);
  return fail(errc::invalid_argument,
              "unknown table {}; keys go at the top level, like {}, and the tables are: {}",
              quote(key),
              quote(find_setting(joined)  ? joined
                    : find_setting(first) ? first
                                          : "memory"),
              join(tables));
}

status apply_key(serve_settings& into, std::string_view key, const toml::node& value) {
  const auto known = find_setting(key);
  if (const auto* table = value.as_table(); table != nullptr && !(known && (*known)->is_table))
    return unknown_table(key, *table);
  TOWPATH_CHECK(known);
  const auto* found = *known;
  const auto text = texts_of(value, *found);
  const auto applied = text ? apply_setting(into, *found, *text) : status{text.error()};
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
