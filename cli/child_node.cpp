#include <towpath/cli/child_node.hpp>

#include <towpath/control/control_client.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/unique_fd.hpp>
#include <towpath/transports/net/credentials.hpp>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

namespace towpath::cli {
namespace {

std::string read_line(int descriptor) {
  std::string line;
  for (char letter = 0; ::read(descriptor, &letter, 1) == 1 && letter != '\n';)
    line += letter;
  return line;
}

} // namespace

result<std::unique_ptr<child_node>> child_node::start(std::uint64_t memory,
                                                      const std::string& policy,
                                                      const kv_model& model,
                                                      std::vector<std::string> flags) {
  const auto size = std::to_string(memory);
  flags.insert(flags.end(), {"--memory", size, "--client-write-limit", size, "--policy", policy});
  TOWPATH_TRY(node, start(std::move(flags)));
  TOWPATH_TRY(cache,
              kv_cache::connect(node->address(), model, {.credentials = node->credentials()}));
  node->cache_ = std::move(cache);
  TOWPATH_TRY(context, tls_context::load({node->credentials()}));
  node->control_ = make_control_client({node->credentials(), context});
  // Both sides have read them, so a kill need not leave them behind.
  node->credentials_.reset();
  return std::move(node);
}

result<std::unique_ptr<child_node>> child_node::start(std::vector<std::string> flags,
                                                      const std::string& shared) {
  auto node = std::make_unique<child_node>();
  if (node->credentials().empty())
    return fail_errno(errc::io, "cannot make a temporary folder");
  flags.insert(flags.begin(), {"towpath", "serve", "--listen", "127.0.0.1:0", "--credentials",
                               shared.empty() ? node->credentials() : shared});
  if (std::ranges::count(flags, "--log-level") == 0)
    flags.insert(flags.end(), {"--log-level", "warning"});
  TOWPATH_TRY(address, node->launch(std::move(flags)));
  node->address_ = address;
  return node;
}

result<std::string> child_node::status_document() const {
  return control_->ask(address_, control::get_status{}, default_timeout);
}

result<std::string> child_node::launch(std::vector<std::string> arguments) {
  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (auto& argument : arguments)
    argv.push_back(argument.data());
  argv.push_back(nullptr);
  // By its real name where it still has one, so that `ps` shows it.
  std::error_code ignored;
  const auto program = std::filesystem::read_symlink("/proc/self/exe", ignored);

  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0)
    return fail_errno(errc::io, "cannot start a node");
  const unique_fd output{ends[0]};
  const auto parent = ::getpid();
  pid_ = ::fork();
  if (pid_ == 0) {
    if (::prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && ::getppid() == parent &&
        ::dup2(ends[1], STDOUT_FILENO) >= 0) {
      ::execv(program.c_str(), argv.data());
      ::execv("/proc/self/exe", argv.data());
    }
    ::_exit(127);
  }
  ::close(ends[1]);
  if (pid_ < 0)
    return fail_errno(errc::io, "cannot start a node");
  constexpr std::string_view ready = "ready ";
  const auto line = read_line(output.get());
  if (!line.starts_with(ready))
    return fail(errc::io, "the node did not start");
  return line.substr(ready.size());
}

child_node::~child_node() {
  cache_.reset();
  if (pid_ <= 0)
    return;
  // It has nothing to save, and this also ends one that is frozen.
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

} // namespace towpath::cli
