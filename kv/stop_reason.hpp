#pragma once

#include <cstdint>

namespace towpath {

/// Why an engine stopped generating an answer. Eviction learns from it how soon the conversation
/// is likely to go on.
enum class stop_reason : std::uint8_t {
  /// The engine does not say.
  unknown,
  /// The model finished its answer, so the next turn waits for the user.
  end_of_turn,
  /// The model called a tool, so the next turn waits for the tool's result.
  tool_call,
  /// The answer reached its limit of tokens.
  length,
  /// The request was cancelled or failed.
  aborted,
};

} // namespace towpath
