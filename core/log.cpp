#include <towpath/core/log.hpp>

#include <towpath/core/os/log_stream.hpp>
#include <towpath/core/request_id.hpp>
#include <towpath/core/text.hpp>

#include <spdlog/pattern_formatter.h>

#include <array>
#include <atomic>

namespace towpath {
namespace {

std::atomic<log_level> threshold{log_level::warning};
std::atomic<bool> as_json{false};

constexpr const char* text_pattern = "%Y-%m-%d %H:%M:%S.%e %n %l: %v";
constexpr const char* json_pattern = R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l",%v})";

/// What is printable has nothing else that JSON must escape.
std::string json_string(std::string_view text) {
  std::string escaped{'"'};
  for (const char letter : printable(text))
    escaped.append(letter == '"' || letter == '\\' ? 1 : 0, '\\').push_back(letter);
  return escaped + '"';
}

void queue_line(log_level level, std::string_view line, std::string_view request) {
  constexpr std::array levels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                              spdlog::level::err, spdlog::level::off};
  const bool json = as_json;
  auto text = json ? R"("message":)" + json_string(line) : printable(line);
  if (!request.empty())
    text += json ? R"(,"request_id":)" + json_string(request)
                 : fmt::format(" (request {})", printable(request));
  // A formatter has state. One that threads shared would need a lock, which a fork could leave
  // held.
  spdlog::pattern_formatter formatter{json ? json_pattern : text_pattern,
                                      json ? spdlog::pattern_time_type::utc
                                           : spdlog::pattern_time_type::local};
  spdlog::memory_buf_t formatted;
  formatter.format({"towpath", levels.at(static_cast<std::size_t>(level)), text}, formatted);
  log_stream::shared().write({formatted.data(), formatted.size()}, level > log_level::debug);
}

} // namespace

void set_log_level(log_level level) {
  threshold = level;
}

void set_json_logs(bool json) {
  as_json = json;
}

bool log_enabled(log_level level) {
  return level >= threshold.load(std::memory_order_relaxed);
}

void write_log(log_level level, std::string_view line) {
  if (const auto dropped = log_stream::shared().take_dropped(); dropped != 0)
    queue_line(log_level::warning,
               fmt::format("dropped {} lines of this log, since stderr did not take them", dropped),
               {});
  queue_line(level, line, scoped_request_id::current());
}

} // namespace towpath
