#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include <sys/uio.h>

struct XXH3_state_s;

namespace towpath {

/// XXH3-64 of bytes that arrive in any pieces.
class running_checksum {
public:
  running_checksum();

  void add(std::span<const iovec> pieces);
  std::uint64_t value() const;

private:
  std::shared_ptr<XXH3_state_s> state_;
};

std::uint64_t checksum_of(std::span<const std::byte> bytes, std::uint64_t seed = 0);

} // namespace towpath
