#pragma once

#include <towpath/core/log_level.hpp>
#include <towpath/node/node_config.hpp>

#include <span>
#include <string_view>

namespace towpath {

/// All that `towpath serve` can be told.
struct serve_settings {
  node_config node;
  log_level logging = log_level::info;
  bool json_logs = false;
  duration drain_timeout = std::chrono::seconds{30};
  bool memory_was_given = false;
};

/// One setting, which is both a key of the configuration file and a flag.
struct setting {
  std::string_view key;
  std::string_view value_name;
  std::string_view help;
  status (*parse)(serve_settings& into, const std::string& text);
  /// Set instead of `parse` for a list, which is a TOML array or a repeated flag.
  status (*parse_list)(serve_settings& into, const std::vector<std::string>& items) = nullptr;
  /// Whether the list's items are KEY=VALUE, which the file gives as a table.
  bool is_table = false;

  /// The key with dashes, such as "--socket-mode".
  std::string flag() const;

  /// Sets the value, and checks it as far as it does not depend on settings that may follow.
  status apply(serve_settings& into, const std::vector<std::string>& values) const;
};

std::span<const setting> all_settings();

/// The error names the nearest key.
result<const setting*> find_setting(std::string_view key);

/// Applies a TOML file. An error names the file, the line and the key.
status apply_config_file(serve_settings& into, const std::string& path);

} // namespace towpath
