#pragma once

#include <towpath/core/result.hpp>

#include <map>
#include <vector>

namespace towpath {

/// Reads "true", "on", "yes" or "1", or their opposites, in any case.
result<bool> parse_switch(std::string_view text);

/// Takes any text as it is.
result<std::string> parse_text(std::string_view text);

result<std::uint32_t> parse_number(std::string_view text);

/// Trims it, and refuses an empty one.
result<std::string> parse_url(std::string_view text);

/// Empty if `key` is not there.
std::string value_in(const std::map<std::string, std::string>& settings, const std::string& key);

/// A list is one value under `key`, or several under `key.0`, `key.1` and so on.
std::vector<std::string> list_in(const std::map<std::string, std::string>& settings,
                                 const std::string& key);

void add_list(std::map<std::string, std::string>& settings, const std::string& key,
              const std::vector<std::string>& items);

} // namespace towpath
