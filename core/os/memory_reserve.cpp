#include <towpath/core/os/memory_reserve.hpp>

#include <towpath/core/units.hpp>

#include <array>
#include <atomic>
#include <cstdlib>
#include <new>

namespace towpath {
namespace {

constexpr std::size_t piece_bytes = mib;

// These are atomics, since the handler can run under any lock, and in a forked child.
std::array<std::atomic<void*>, 16> pieces{};
std::atomic<bool> is_whole{false};
std::atomic<std::new_handler> programs_handler{nullptr};

/// `new` tries again when this returns.
void on_failed_allocation() {
  if (spend_memory_reserve())
    return;
  if (const auto next = programs_handler.load())
    return next();
  throw std::bad_alloc{};
}

bool refill() {
  static std::atomic_flag installed;
  if (!installed.test_and_set())
    programs_handler = std::set_new_handler(on_failed_allocation);
  for (auto& piece : pieces) {
    if (piece != nullptr)
      continue;
    void* fresh = std::malloc(piece_bytes);
    if (fresh == nullptr)
      return false;
    std::free(piece.exchange(fresh));
  }
  is_whole = true;
  return true;
}

} // namespace

status check_memory_reserve() {
  if (is_whole.load(std::memory_order_relaxed) || refill())
    return {};
  try {
    return error{errc::out_of_memory,
                 "the process is out of memory; raise its limit on address space (ulimit -v)"};
  } catch (const std::bad_alloc&) {
    // A string that is this short needs no allocation.
    return error{errc::out_of_memory, "out of memory"};
  }
}

bool spend_memory_reserve() {
  is_whole = false;
  for (auto& piece : pieces)
    if (void* held = piece.exchange(nullptr)) {
      std::free(held);
      return true;
    }
  return false;
}

} // namespace towpath
