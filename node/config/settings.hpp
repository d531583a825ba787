#pragma once

#include <towpath/core/log_level.hpp>
#include <towpath/core/setting.hpp>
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

using setting = setting_of<serve_settings>;

/// The key with dashes, such as "--socket-mode".
std::string flag_of(const setting& which);

/// Sets the value, and checks it as far as it does not depend on settings that may follow.
status apply_setting(serve_settings& into, const setting& which,
                     const std::vector<std::string>& values);

std::span<const setting> all_settings();

/// The error names the nearest key.
result<const setting*> find_setting(std::string_view key);

/// Applies a TOML file. An error names the file, the line and the key.
status apply_config_file(serve_settings& into, const std::string& path);

} // namespace towpath
