#include <towpath/core/os/program.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/units.hpp>

#include <array>
#include <csignal>
#include <thread>

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

namespace towpath {
namespace {

constexpr auto poll_interval = std::chrono::milliseconds{5};

std::uint64_t size_of(const unique_fd& file) {
  struct stat facts {};
  return ::fstat(file.get(), &facts) == 0 ? facts.st_size : 0;
}

std::string text_in(const unique_fd& file, std::uint64_t limit) {
  std::string text(std::min(size_of(file), limit), '\0');
  text.resize(std::max<ssize_t>(::pread(file.get(), text.data(), text.size(), 0), 0));
  return text;
}

/// The child leads a process group, so that all which it starts can be killed with it.
result<pid_t> spawn(std::string command, const unique_fd& output, const unique_fd& errors) {
  posix_spawn_file_actions_t files{};
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawn_file_actions_adddup2(&files, output.get(), STDOUT_FILENO);
  ::posix_spawn_file_actions_adddup2(&files, errors.get(), STDERR_FILENO);
  ::posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  // Towpath's threads block signals, and a node ignores SIGPIPE. A child would inherit both.
  posix_spawnattr_t attributes{};
  ::posix_spawnattr_init(&attributes);
  sigset_t signals;
  ::sigemptyset(&signals);
  ::posix_spawnattr_setsigmask(&attributes, &signals);
  ::sigfillset(&signals);
  ::posix_spawnattr_setsigdefault(&attributes, &signals);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK |
                                              POSIX_SPAWN_SETSIGDEF);
  std::string shell = "/bin/sh";
  std::string flag = "-c";
  const std::array<char*, 4> arguments{shell.data(), flag.data(), command.data(), nullptr};
  pid_t child = 0;
  const int failure =
      ::posix_spawn(&child, shell.c_str(), &files, &attributes, arguments.data(), environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&files);
  if (failure != 0)
    return fail(errc::io, "cannot start {}: {}", shell, describe_errno(failure));
  return child;
}

} // namespace

result<program_output> run_program(const std::string& command, std::uint64_t limit,
                                   const std::function<bool()>& stopped) {
  // Unlike a pipe, a file has no end to wait for, which a daemon that the command starts would
  // hold.
  const unique_fd output{::memfd_create("output", MFD_CLOEXEC)};
  const unique_fd errors{::memfd_create("errors", MFD_CLOEXEC)};
  if (!output || !errors)
    return fail_errno(errc::io, "cannot make a file for its output");
  TOWPATH_TRY(child, spawn(command, output, errors));
  // In a process that ignores SIGCHLD the wait fails, and the status stays at success.
  int ending = 0;
  while (::waitpid(child, &ending, WNOHANG) == 0) {
    const bool has_too_much = size_of(output) + size_of(errors) > limit;
    if (has_too_much || stopped()) {
      ::kill(-child, SIGKILL);
      ::waitpid(child, nullptr, 0);
      return has_too_much ? fail(errc::invalid_argument, "it printed over {}", format_size(limit))
                          : fail(errc::timeout, "it did not end in time");
    }
    std::this_thread::sleep_for(poll_interval);
  }
  return program_output{ending == 0, text_in(output, limit), text_in(errors, limit)};
}

} // namespace towpath
