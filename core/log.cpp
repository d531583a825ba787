#include <towpath/core/log.hpp>

#include <towpath/core/text.hpp>

#include <spdlog/logger.h>
#include <spdlog/sinks/ansicolor_sink.h>

#include <array>
#include <atomic>

namespace towpath {
namespace {

std::atomic<log_level> threshold{log_level::warning};

// Never destroyed, since threads may log while the process exits.
spdlog::logger& logger() {
  static auto* const instance = [] {
    auto* made =
        new spdlog::logger{"towpath", std::make_shared<spdlog::sinks::ansicolor_stderr_sink_mt>()};
    made->set_pattern("%Y-%m-%d %H:%M:%S.%e %n %^%l%$: %v");
    made->set_level(spdlog::level::trace);
    return made;
  }();
  return *instance;
}

} // namespace

void set_log_level(log_level level) {
  threshold = level;
}

bool log_enabled(log_level level) {
  return level >= threshold.load(std::memory_order_relaxed);
}

void write_log(log_level level, std::string_view line) {
  constexpr std::array levels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                              spdlog::level::err, spdlog::level::off};
  const auto text = printable(line);
  logger().log(levels.at(static_cast<std::size_t>(level)), spdlog::string_view_t{text});
}

} // namespace towpath
