#include <towpath/core/error.hpp>

#include <towpath/core/fail.hpp>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include <sys/resource.h>

namespace towpath {

std::string_view to_string(errc code) {
  constexpr std::array<std::string_view, 15> names{
      "invalid_argument", "not_found",   "not_implemented", "no_capable_backend",
      "timeout",          "cancelled",   "overloaded",      "out_of_memory",
      "stale_handle",     "unreachable", "peer_lost",       "unauthenticated",
      "protocol",         "io",          "internal"};
  const auto index = static_cast<std::size_t>(code) - 1;
  return index < names.size() ? names[index] : "unknown";
}

std::string describe_errno(int number) {
  auto words = std::generic_category().message(number);
  if (rlimit limit{}; number == EMFILE && ::getrlimit(RLIMIT_NOFILE, &limit) == 0)
    words += fmt::format("; raise the limit of {} (ulimit -n)", limit.rlim_cur);
  if (rlimit limit{};
      number == EFBIG && ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
    words += fmt::format("; raise the limit of {} bytes (ulimit -f)", limit.rlim_cur);
  return words;
}

void detail::abort_on_unchecked(const error& failure) {
  fmt::print(stderr, "towpath: used the value of a failed result: {}\n", failure.message);
  std::abort();
}

} // namespace towpath
