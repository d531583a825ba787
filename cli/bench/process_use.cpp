#include <towpath/cli/bench/process_use.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/units.hpp>

#include <ctime>

namespace towpath::cli {

result<std::uint64_t> memory_of(pid_t process, std::string_view field) {
  const auto kilobytes = number_in(fmt::format("/proc/{}/status", process), field);
  if (!kilobytes)
    return fail(errc::io, "cannot read {} of process {}", field, process);
  return *kilobytes * kib;
}

result<double> cpu_seconds_of(pid_t process) {
  clockid_t clock{};
  timespec used{};
  if (::clock_getcpuclockid(process, &clock) != 0 || ::clock_gettime(clock, &used) != 0)
    return fail(errc::io, "cannot read the CPU time of process {}", process);
  return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) / 1e9;
}

} // namespace towpath::cli
