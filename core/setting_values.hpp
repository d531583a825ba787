#pragma once

#include <towpath/core/result.hpp>

#include <map>
#include <vector>

namespace towpath {

/// Reads "true", "on", "yes" or "1", or their opposites, in any case.
result<bool> parse_switch(std::string_view text);

/// Empty if `key` is not there.
std::string value_in(const std::map<std::string, std::string>& settings, const std::string& key);

/// A list is one value under `key`, or several under `key.0`, `key.1` and so on.
std::vector<std::string> list_in(const std::map<std::string, std::string>& settings,
                                 const std::string& key);

} // namespace towpath
