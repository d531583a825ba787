#pragma once

#include <towpath/core/result.hpp>

#include <string>
#include <string_view>

namespace towpath {

/// Empty if it is not set.
std::string environment_variable(const char* name);

/// `HOME`, or else what the list of users says. Empty if neither knows.
std::string home_folder();

/// The path that a person means by `text`, which no shell has seen. It expands a leading `~` or
/// `~USER`, and takes a `file:` URL of this machine. It refuses other URLs, and `$NAME` or
/// `${NAME}` in a path that does not exist, since those would become folders with such names.
result<std::string> expand_path(std::string_view text);

} // namespace towpath
