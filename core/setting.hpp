#pragma once

#include <towpath/core/fail.hpp>

#include <functional>
#include <vector>

namespace towpath {

/// One setting of a `Target`, which is both a key of the configuration file and a flag.
template <class Target>
struct setting_of {
  std::string_view key;
  std::string_view value_name;
  std::string_view help;
  std::function<status(Target& into, const std::string& text)> parse;
  /// Set instead of `parse` for a list, which is a TOML array or a repeated flag.
  std::function<status(Target& into, const std::vector<std::string>& items)> parse_list;
  /// Whether the list's items are KEY=VALUE, which the file gives as a table.
  bool is_table = false;
};

/// Parses a setting's text into the member that `Path` leads to.
template <auto Parse, auto... Path>
inline constexpr auto set_member = [](auto& into, const std::string& text) -> status {
  TOWPATH_TRY(value, Parse(text));
  (into.*....*Path) = std::move(value);
  return {};
};

} // namespace towpath
