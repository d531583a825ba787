#pragma once

#include <towpath/core/tensor_view.hpp>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>

// A tensor may be a mapping of a file whose server has stalled, or may be in swap. Whatever reads
// it then stops for as long as the kernel does, so no actor or transport may be the first to.
namespace towpath::detail::relay {

using page_ranges = std::vector<std::span<std::byte>>;

/// The ranges of the CPU's tensors in which some page is not in memory. It touches none.
page_ranges absent_pages(std::span<const tensor_view> tensors);

/// Has the kernel bring pages in. Since that reads no byte, the pages' owner may free them in the
/// meantime, and nobody has to wait for a request that stalls. Thread-safe.
class pager : public std::enable_shared_from_this<pager> {
public:
  /// `done` runs on any thread, also if the pages could not be brought in.
  void page_in(page_ranges wanted, std::function<void()> done);

private:
  void work();

  std::mutex mutex_;
  std::deque<std::pair<page_ranges, std::function<void()>>> waiting_;
  unsigned threads_ = 0;
};

} // namespace towpath::detail::relay
