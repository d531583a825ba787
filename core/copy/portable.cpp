#include <towpath/core/copy/copy_loops.hpp>

namespace towpath {
namespace {

struct plain_line {
  static constexpr bool has_string_moves = false;

  static void copy(std::byte* to, const std::byte* from) { std::memcpy(to, from, cache_line); }
  static void stream(std::byte* to, const std::byte* from) { copy(to, from); }
  static void fence() {}
};

} // namespace

constinit const copy_kernels portable_copy_kernels = copy_loops<plain_line>::kernels();

} // namespace towpath
