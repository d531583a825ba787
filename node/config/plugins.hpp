#pragma once

#include <towpath/core/result.hpp>

namespace towpath {

/// Loads a shared library for good, and has it register its backends, once in each process.
status load_plugin(const std::string& path);

} // namespace towpath
