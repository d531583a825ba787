#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace towpath {

/// `text` with control characters and invalid UTF-8 written as `\xNN`, safe for a terminal.
std::string printable(std::string_view text);

/// `text` in double quotes, printable, and cut short if long. For users' words in messages.
std::string quote(std::string_view text);

std::string join(std::span<const std::string> words, std::string_view separator = ", ");

/// The trimmed pieces between the separators. There is always one.
std::vector<std::string> split(std::string_view text, char separator);

std::string_view trim(std::string_view text);

std::string lower_case(std::string_view text);

/// The candidate with the least edit distance to `word`. Empty when there are none.
std::string nearest(std::string_view word, std::span<const std::string> candidates);

} // namespace towpath
