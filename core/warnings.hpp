#pragma once

#include <towpath/core/log_level.hpp>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// The process's record of its fallbacks, its bypasses and its set-ups that cannot work. A node
// shows it in its status and its metrics. docs/operations.md lists the kinds.
namespace towpath {

struct warning {
  /// A label of the metrics, in lower-case words with underscores.
  std::string kind;
  /// What it concerns, such as a tier. May be empty.
  std::string subject;
  /// That of the latest time.
  std::string message;
  std::uint64_t count = 0;
};

/// Counts `count` cases, and logs the message if it is the first of this kind for this subject. It
/// is thread-safe. Once a kind has many subjects, the further ones share an entry.
void note_warning(std::string_view kind, std::string_view subject, std::string message,
                  std::uint64_t count = 1, log_level level = log_level::warning);

std::vector<warning> noted_warnings();

} // namespace towpath
