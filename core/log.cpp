#include <towpath/core/log.hpp>

#include <towpath/core/request_id.hpp>
#include <towpath/core/text.hpp>

#include <spdlog/logger.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/ansicolor_sink.h>

#include <array>
#include <atomic>

namespace towpath {
namespace {

std::atomic<log_level> threshold{log_level::warning};
std::atomic<bool> as_json{false};

constexpr const char* text_pattern = "%Y-%m-%d %H:%M:%S.%e %n %^%l%$: %v";
constexpr const char* json_pattern = R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l",%v})";

/// What is printable has nothing else that JSON must escape.
std::string json_string(std::string_view text) {
  std::string escaped{'"'};
  for (const char letter : printable(text))
    escaped.append(letter == '"' || letter == '\\' ? 1 : 0, '\\').push_back(letter);
  return escaped + '"';
}

// Never destroyed, since threads may log while the process exits.
spdlog::logger& logger() {
  static auto* const instance = [] {
    auto* made =
        new spdlog::logger{"towpath", std::make_shared<spdlog::sinks::ansicolor_stderr_sink_mt>()};
    made->set_pattern(text_pattern);
    made->set_level(spdlog::level::trace);
    return made;
  }();
  return *instance;
}

} // namespace

void set_log_level(log_level level) {
  threshold = level;
}

void set_json_logs(bool json) {
  as_json = json;
  logger().set_pattern(json ? json_pattern : text_pattern,
                       json ? spdlog::pattern_time_type::utc : spdlog::pattern_time_type::local);
}

bool log_enabled(log_level level) {
  return level >= threshold.load(std::memory_order_relaxed);
}

void write_log(log_level level, std::string_view line) {
  constexpr std::array levels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                              spdlog::level::err, spdlog::level::off};
  const auto& request = scoped_request_id::current();
  auto text = as_json ? R"("message":)" + json_string(line) : printable(line);
  if (!request.empty())
    text += as_json ? R"(,"request_id":)" + json_string(request)
                    : fmt::format(" (request {})", printable(request));
  logger().log(levels.at(static_cast<std::size_t>(level)), spdlog::string_view_t{text});
}

} // namespace towpath
