#pragma once

#include <towpath/core/fail.hpp>
#include <towpath/core/wire.hpp>

#include <cstdint>

namespace towpath {

/// The versions of a protocol that one side speaks.
struct version_range {
  constexpr version_range(std::uint32_t only) : version_range(only, only) {}
  constexpr version_range(std::uint32_t from, std::uint32_t to) : oldest(from), newest(to) {}

  std::uint32_t oldest;
  std::uint32_t newest;
};

/// Fails, naming both sides' versions, unless they have one in common.
inline status check_version(std::string_view protocol, version_range theirs, version_range ours) {
  if (theirs.newest >= ours.oldest && ours.newest >= theirs.oldest)
    return {};
  return fail(errc::protocol, "{} protocol versions {} and {} cannot talk to each other", protocol,
              theirs.newest, ours.newest);
}

/// The same for a frame that begins with its version. One that is too short for that is left to
/// the caller's check of the whole frame.
inline status read_version(std::string_view protocol, wire_reader& read, version_range ours) {
  std::uint16_t version = 0;
  read(version);
  return read.ok() ? check_version(protocol, version, ours) : status{};
}

} // namespace towpath
