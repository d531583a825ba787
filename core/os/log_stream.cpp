#include <towpath/core/os/log_stream.hpp>

#include <towpath/core/os/per_process.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/core/units.hpp>

#include <climits>
#include <cstdlib>

#include <poll.h>
#include <unistd.h>

namespace towpath {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_queued_bytes = mib;
constexpr auto urgent_wait = 50ms;
constexpr auto exit_wait = 1s;

bool is_writable(int milliseconds) {
  pollfd stream{STDERR_FILENO, POLLOUT, 0};
  return ::poll(&stream, 1, milliseconds) == 1 && stream.revents == POLLOUT;
}

/// Unless it `may_block`, it writes only what a pipe is sure to take at once.
bool write_line(std::string_view rest, bool may_block) {
  while (!rest.empty() && (may_block || is_writable(0))) {
    const auto count =
        ::write(STDERR_FILENO, rest.data(),
                may_block ? rest.size() : std::min<std::size_t>(rest.size(), PIPE_BUF));
    if (count >= 0)
      rest.remove_prefix(count);
    else if (errno != EAGAIN || !may_block || !is_writable(-1))
      break;
  }
  return rest.empty();
}

} // namespace

log_stream& log_stream::shared() {
  auto& stream = per_process<log_stream>([] { return std::make_unique<log_stream>(); });
  [[maybe_unused]] static const int registered = std::atexit([] {
    auto& last = shared();
    std::unique_lock lock{last.mutex_};
    last.await_written(lock, exit_wait);
  });
  return stream;
}

void log_stream::write(std::string line, bool urgent) {
  std::unique_lock lock{mutex_};
  if (queued_bytes_ >= max_queued_bytes) {
    ++dropped_;
    return;
  }
  queued_bytes_ += lines_.emplace_back(std::move(line)).size();
  if (std::exchange(writing_, true))
    return;
  lock.unlock();
  try {
    start_thread("towpath-log", [this] { write_queue(true); }).detach();
  } catch (const std::exception&) {
    // The line may be the very one that says that threads have run out.
    return write_queue(false);
  }
  lock.lock();
  if (urgent)
    await_written(lock, urgent_wait);
}

std::uint64_t log_stream::take_dropped() {
  const std::lock_guard lock{mutex_};
  return queued_bytes_ < max_queued_bytes / 2 ? std::exchange(dropped_, 0) : 0;
}

void log_stream::write_queue(bool may_block) {
  std::unique_lock lock{mutex_};
  while (!lines_.empty()) {
    const auto line = std::move(lines_.front());
    lines_.pop_front();
    lock.unlock();
    const bool written = write_line(line, may_block);
    lock.lock();
    queued_bytes_ -= line.size();
    dropped_ += written ? 0 : 1;
  }
  writing_ = false;
  written_.notify_all();
}

void log_stream::await_written(std::unique_lock<std::mutex>& lock,
                               std::chrono::milliseconds longest) {
  written_.wait_for(lock, longest, [this] { return !writing_; });
}

} // namespace towpath
