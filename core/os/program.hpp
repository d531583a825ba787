#pragma once

#include <towpath/core/result.hpp>

#include <cstdint>
#include <functional>
#include <string>

namespace towpath {

struct program_output {
  bool succeeded = false;
  std::string output;
  std::string errors;
};

/// Runs a command line in the shell, with no input, and waits for it. It kills the command and
/// fails once that has printed over `limit` bytes, or with `timeout` once `stopped` is true.
result<program_output> run_program(const std::string& command, std::uint64_t limit,
                                   const std::function<bool()>& stopped);

} // namespace towpath
