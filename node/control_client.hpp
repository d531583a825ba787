#pragma once

#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>

#include <string>

namespace towpath {

/// Connects to a node's control port, makes one call, and returns the reply's body. No thread or
/// connection outlives it.
result<std::string> call_node(const std::string& address, const std::string& credentials_folder,
                              const std::string& verb, time_point deadline);

} // namespace towpath
