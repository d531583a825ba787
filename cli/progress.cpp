#include <towpath/cli/progress.hpp>

#include <towpath/cli/output.hpp>

#include <fmt/core.h>

#include <unistd.h>

namespace towpath::cli {
namespace {

constexpr std::size_t bar_width = 30;
constexpr const char* wipe_line = "\r\033[K";

} // namespace

progress_bar::progress_bar(std::string label, std::size_t total)
    : label_(std::move(label)), total_(std::max<std::size_t>(total, 1)),
      visible_(::isatty(STDERR_FILENO) != 0) {}

progress_bar::~progress_bar() {
  if (visible_)
    static_cast<void>(std::fputs(wipe_line, stderr));
}

void progress_bar::step() {
  ++done_;
  if (!visible_ || steady_clock::now() < next_draw_)
    return;
  next_draw_ = steady_clock::now() + std::chrono::milliseconds{100};
  const auto line = fmt::format("{}{} [{:<{}}] {}/{}", wipe_line, label_,
                                std::string(bar_width * done_ / total_, '#'), bar_width,
                                with_commas(done_), with_commas(total_));
  static_cast<void>(std::fputs(line.c_str(), stderr));
}

} // namespace towpath::cli
