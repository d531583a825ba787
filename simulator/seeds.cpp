#include <towpath/simulator/seeds.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>

#include <fstream>

namespace towpath::simulator {
namespace {

constexpr std::size_t trace_lines_shown = 20;

result<std::uint64_t> from_environment(const char* name, std::uint64_t otherwise) {
  const char* text = ::secure_getenv(name);
  if (text == nullptr)
    return otherwise;
  auto number = parse_count(text, 1, UINT64_MAX - 1);
  return number ? number : about(name, number.error());
}

/// This process's command line, quoted for a shell.
std::string own_command() {
  std::ifstream arguments{"/proc/self/cmdline"};
  std::string command;
  for (std::string argument; std::getline(arguments, argument, '\0');) {
    command += " '";
    for (const char letter : argument)
      command += letter == '\'' ? std::string{"'\\''"} : std::string{letter};
    command += '\'';
  }
  return command;
}

status run_seed(std::uint64_t seed, const std::function<status(simulation&)>& scenario) {
  simulation run{seed};
  const auto outcome = scenario(run);
  if (outcome)
    return {};
  const std::span trace{run.trace()};
  return fail(outcome.error().code, "seed {}: {}\n{}\nreplay it with: TOWPATH_SEED={}{}", seed,
              outcome.error().message,
              join(trace.last(std::min(trace.size(), trace_lines_shown)), "\n"), seed,
              own_command());
}

} // namespace

status for_each_seed(std::uint64_t count, const std::function<status(simulation&)>& scenario) {
  TOWPATH_TRY(seeds, from_environment("TOWPATH_SEEDS", count));
  TOWPATH_TRY(first, from_environment("TOWPATH_SEED", 1));
  TOWPATH_TRY(last, from_environment("TOWPATH_SEED", seeds));
  for (auto seed = first; seed <= last; ++seed)
    TOWPATH_CHECK(run_seed(seed, scenario));
  return {};
}

result<std::uint64_t> for_seeds_during(duration time, std::uint64_t first,
                                       const std::function<status(simulation&)>& scenario) {
  TOWPATH_TRY(seed, from_environment("TOWPATH_SEED", first));
  TOWPATH_TRY(last, from_environment("TOWPATH_SEED", UINT64_MAX));
  for (const auto end = deadline_after(steady_clock::now(), time);; ++seed) {
    TOWPATH_CHECK(run_seed(seed, scenario));
    if (seed == last || steady_clock::now() >= end)
      return seed;
  }
}

} // namespace towpath::simulator
