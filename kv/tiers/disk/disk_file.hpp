#pragma once

#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/result.hpp>

#include <memory>
#include <span>

namespace towpath::kv::disk {

/// Whole pages, to or from memory that is aligned to a page.
struct file_operation {
  std::uint64_t offset = 0;
  std::span<std::byte> bytes;
  /// The `errno` of a failure. A read past the end gives ENODATA.
  int failure = 0;
};

enum class file_direction { read, write };

/// One file of the pool. Thread-safe, and every call blocks. The simulator has its own.
class disk_file {
public:
  virtual ~disk_file() = default;

  virtual const std::string& name() const = 0;
  virtual std::uint64_t size() const = 0;

  /// Preallocates or truncates to `bytes`, or to as much as there is room for. Returns the size.
  virtual std::uint64_t resize(std::uint64_t bytes) = 0;

  /// Runs them side by side, and returns once all have ended.
  virtual void run(file_direction direction, std::span<file_operation> operations) = 0;

  /// Through the device's own cache.
  virtual status flush() = 0;
};

/// Takes over an open file. Where the system lacks io_uring or direct I/O, it does without.
std::unique_ptr<disk_file> make_disk_file(std::string name, unique_fd file, bool io_uring,
                                          bool direct);

} // namespace towpath::kv::disk
