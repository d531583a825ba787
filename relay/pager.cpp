#include <towpath/relay/pager.hpp>

#include <towpath/core/copy/byte_stream.hpp>
#include <towpath/core/os/mapping.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/relay/protocol.hpp>

#include <algorithm>
#include <array>

#include <sys/mman.h>

namespace towpath::detail::relay {
namespace {

// Linux 5.14's MADV_POPULATE_READ, which the headers of glibc 2.28 do not name.
constexpr int populate_for_reading = 22;

constexpr unsigned max_threads = 64;

// Runs that lie this close are looked at as one range, which saves system calls.
constexpr std::size_t max_gap = 16 * page_size;

bool is_resident(std::span<std::byte> pages) {
  std::array<unsigned char, 4096> flags;
  while (!pages.empty()) {
    const auto size = std::min(pages.size(), flags.size() * page_size);
    // Whoever reads memory that is not mapped finds that out, and says so.
    if (::mincore(pages.data(), size, flags.data()) != 0)
      return true;
    if (!std::all_of(flags.data(), flags.data() + divide_up(size, page_size),
                     [](unsigned char each) { return (each & 1U) != 0; }))
      return false;
    pages = pages.subspan(size);
  }
  return true;
}

/// From a tensor's lowest byte to its highest.
std::span<std::byte> extent_of(const tensor_view& tensor) {
  const auto [lowest, highest] = reach_of(tensor);
  return {static_cast<std::byte*>(tensor.data) + lowest,
          static_cast<std::size_t>(highest - lowest)};
}

/// Gathers ranges that follow one another closely, and keeps those that are not resident.
class absence_finder {
public:
  void add(void* data, std::size_t size) {
    auto* begin = static_cast<std::byte*>(data);
    if (begin < begin_ || begin > end_ + max_gap) {
      flush();
      begin_ = end_ = begin - reinterpret_cast<std::uintptr_t>(begin) % page_size;
    }
    end_ = std::max(end_, begin + size);
  }

  page_ranges finish() && {
    flush();
    return std::move(absent_);
  }

private:
  void flush() {
    if (!is_resident({begin_, end_}))
      absent_.emplace_back(begin_, end_);
  }

  std::byte* begin_ = nullptr;
  std::byte* end_ = nullptr;
  page_ranges absent_;
};

} // namespace

page_ranges absent_pages(std::span<const tensor_view> tensors) {
  absence_finder finder;
  for (const auto& tensor : tensors) {
    if (tensor.device.kind != device_kind::cpu || tensor.elements() == 0)
      continue;
    // One with wide gaps and short runs is copied on an executor, unless it is small.
    if (const auto whole = extent_of(tensor); whole.size() <= 2 * tensor.bytes() + max_gap) {
      finder.add(whole.data(), whole.size());
    } else if (has_long_runs(tensor) || tensor.bytes() <= inline_bytes) {
      for (const auto& run : runs_of(tensor, {0, tensor.bytes()}))
        finder.add(run.iov_base, run.iov_len);
    }
  }
  return std::move(finder).finish();
}

void pager::page_in(page_ranges wanted, std::function<void()> done) {
  std::unique_lock lock{mutex_};
  try {
    if (threads_ < max_threads) {
      start_thread("towpath-pages", [self = shared_from_this()] { self->work(); }).detach();
      ++threads_;
    }
  } catch (const std::exception& problem) {
    lock.unlock();
    note_warning("shortage", "threads",
                 std::string{"reading a tensor that is not in memory: "} + problem.what());
    return done();
  }
  waiting_.emplace_back(std::move(wanted), std::move(done));
}

void pager::work() {
  std::unique_lock lock{mutex_};
  for (; !waiting_.empty(); lock.lock()) {
    const auto [ranges, done] = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    for (const auto& range : ranges)
      ::madvise(range.data(), range.size(), populate_for_reading);
    done();
  }
  --threads_;
}

} // namespace towpath::detail::relay
