#pragma once

#include <support/relays.hpp>

#include <algorithm>
#include <csignal>
#include <filesystem>

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

namespace towpath::test {

inline pid_t spawn(std::vector<std::string> words, int input_and_output = -1) {
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  for (const int target : {STDIN_FILENO, STDOUT_FILENO})
    if (input_and_output >= 0)
      ::posix_spawn_file_actions_adddup2(&actions, input_and_output, target);
  pid_t child = 0;
  const int failure =
      ::posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  BOOST_REQUIRE_EQUAL(failure, 0);
  return child;
}

/// A program beside this one, which has a relay and takes orders by lines.
class peer_process {
public:
  explicit peer_process(std::size_t size, const char* program = "relay_peer") {
    std::array<int, 2> ends{};
    BOOST_REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
    line_ = unique_fd{ends[0]};
    const unique_fd theirs{ends[1]};
    pid_ = spawn({std::filesystem::read_symlink("/proc/self/exe").replace_filename(program),
                  variant(), test_credentials(), std::to_string(size)},
                 theirs.get());
  }

  ~peer_process() { kill(); }

  pid_t pid() const { return pid_; }

  void tell(const std::string& line) const {
    ::send(line_.get(), (line + '\n').data(), line.size() + 1, MSG_NOSIGNAL);
  }

  std::string hear() const {
    std::string line;
    for (char letter = 0; ::read(line_.get(), &letter, 1) == 1 && letter != '\n';)
      line += letter;
    return line;
  }

  relay_metadata put(const std::string& order = "put") const {
    tell(order);
    return must(relay_metadata::parse(hear()));
  }

  void await_stop() const { ::waitpid(pid_, nullptr, WUNTRACED); }

  void freeze() const {
    ::kill(pid_, SIGSTOP);
    await_stop();
  }

  void thaw() const { ::kill(pid_, SIGCONT); }

  void kill() {
    if (pid_ != 0 && ::kill(pid_, SIGKILL) == 0)
      ::waitpid(std::exchange(pid_, 0), nullptr, 0);
  }

private:
  unique_fd line_;
  pid_t pid_ = 0;
};

} // namespace towpath::test
