#pragma once

#include <cstdint>

namespace towpath {

/// Names one run of a process or arena. A restart gets a new one.
enum class incarnation : std::uint64_t {};

/// Names one connection of a transport. Never reused.
enum class channel_id : std::uint64_t {};

/// Names something lent, until it is given back. Never reused; zero is none.
enum class lease_id : std::uint64_t {};

} // namespace towpath
