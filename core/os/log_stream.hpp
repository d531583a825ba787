#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <string>

namespace towpath {

/// Writes lines to stderr, which may be a pipe that nobody reads or a file on a server that is
/// gone. So a thread does the writing, and lives only while there are lines. Thread-safe.
class log_stream {
public:
  /// The process's own. It is never destroyed, and a forked child gets a new one.
  static log_stream& shared();

  /// Queues a line, or drops it if 1 MiB is queued. If it is `urgent` and no line is ahead of it,
  /// this waits a moment for it, so that it is out before whatever the caller does next.
  void write(std::string line, bool urgent);

  /// How many lines were dropped since the last call. Zero until the queue has room to say so.
  std::uint64_t take_dropped();

private:
  void write_queue(bool may_block);
  void await_written(std::unique_lock<std::mutex>& lock, std::chrono::milliseconds longest);

  std::mutex mutex_;
  std::condition_variable written_;
  std::deque<std::string> lines_;
  std::size_t queued_bytes_ = 0;
  std::uint64_t dropped_ = 0;
  bool writing_ = false;
};

} // namespace towpath
