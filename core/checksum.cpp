#include <towpath/core/checksum.hpp>

#include <xxhash.h>
#if defined(TOWPATH_XXH_DISPATCH)
// Replaces the functions below with ones that pick their vector code at run time.
#include <xxh_x86dispatch.h>
#endif

namespace towpath {

running_checksum::running_checksum() : state_(XXH3_createState(), XXH3_freeState) {
  if (!state_)
    throw std::bad_alloc{};
  XXH3_64bits_reset(state_.get());
}

void running_checksum::add(std::span<const iovec> pieces) {
  for (const auto& piece : pieces)
    XXH3_64bits_update(state_.get(), piece.iov_base, piece.iov_len);
}

std::uint64_t running_checksum::value() const {
  return XXH3_64bits_digest(state_.get());
}

std::uint64_t checksum_of(std::span<const std::byte> bytes, std::uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

} // namespace towpath
