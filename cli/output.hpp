#pragma once

#include <towpath/core/result.hpp>

#include <cstdint>
#include <string>
#include <vector>

namespace towpath::cli {

/// Writes a result to stdout. It fails if that is lost, as on a full disk.
status print(const std::string& text);

using table = std::vector<std::vector<std::string>>;

/// Lines with aligned columns, in which control characters are escaped.
std::string format_table(const table& rows);

/// Such as "288,500".
std::string with_commas(std::uint64_t number);

/// Such as "13.6%". Zero of zero is "0.0%".
std::string percent(std::uint64_t part, std::uint64_t whole);

} // namespace towpath::cli
