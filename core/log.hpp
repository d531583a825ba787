#pragma once

#include <towpath/core/log_level.hpp>

#include <fmt/core.h>

#include <string_view>

namespace towpath {

bool log_enabled(log_level level);

/// Has each line be a JSON object.
void set_json_logs(bool json);

/// Writes one line, with control characters escaped, and with the thread's request id.
void write_log(log_level level, std::string_view line);

template <class... Args>
void log(log_level level, fmt::format_string<Args...> format, Args&&... args) {
  if (log_enabled(level))
    write_log(level, fmt::format(format, std::forward<Args>(args)...));
}

} // namespace towpath
