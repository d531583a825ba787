#pragma once

#include <towpath/core/result.hpp>

#include <cstdint>
#include <string_view>

#include <sys/types.h>

namespace towpath::cli {

/// A size from the process's /proc status, such as "VmHWM:".
result<std::uint64_t> memory_of(pid_t process, std::string_view field);

result<double> cpu_seconds_of(pid_t process);

} // namespace towpath::cli
