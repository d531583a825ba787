#pragma once

#include <towpath/core/result.hpp>

#include <cstdint>
#include <span>

namespace towpath {

/// What another project's transfer library, such as NIXL, supplies to `make_mover_transport`. Any
/// thread may call it, and every call may block. It is destroyed only when no read is in flight.
class byte_mover {
public:
  virtual ~byte_mover() = default;

  /// Lets peers read `memory`, and lets reads land in it. The memory outlives the mover.
  virtual status register_memory(std::span<std::byte> memory) = 0;

  /// What a peer needs in order to read from this mover. Called once, after all registrations.
  virtual result<std::string> describe() = 0;

  /// Fills `into` from `address` in the peer that described itself as `peer`. It returns only when
  /// nothing writes to `into` any more, however long that takes.
  virtual status read(const std::string& peer, std::uint64_t address,
                      std::span<std::byte> into) = 0;

  /// Frees what is held for a peer from which no read is in flight. A later read may name it again.
  virtual void drop(const std::string& peer) = 0;
};

} // namespace towpath
