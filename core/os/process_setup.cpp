#include <towpath/core/os/process_setup.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/memory_reserve.hpp>

#include <csignal>

#include <fcntl.h>
#include <unistd.h>

namespace towpath {
namespace {

sigset_t file_size_signal() {
  sigset_t only;
  ::sigemptyset(&only);
  ::sigaddset(&only, SIGXFSZ);
  return only;
}

} // namespace

file_size_signal_ignored::file_size_signal_ignored() {
  const auto only = file_size_signal();
  sigset_t previous;
  ::pthread_sigmask(SIG_BLOCK, &only, &previous);
  was_blocked_ = ::sigismember(&previous, SIGXFSZ) == 1;
}

file_size_signal_ignored::~file_size_signal_ignored() {
  if (was_blocked_)
    return;
  const auto only = file_size_signal();
  const timespec at_once{};
  ::sigtimedwait(&only, nullptr, &at_once);
  ::pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
}

status prepare_process() {
  TOWPATH_CHECK(check_memory_reserve());
  // If shared memory or a disk's file got the number of stderr, log lines would land in tensors.
  // A descriptor of this kind takes the number, and still fails every read and write.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(stream, F_GETFD) >= 0)
      continue;
    const int filler = ::open("/", O_PATH | O_CLOEXEC);
    if (filler < 0)
      return fail_errno(errc::io, "cannot fill the place of a closed standard stream");
    if (filler > STDERR_FILENO)
      ::close(filler);
  }
  return {};
}

} // namespace towpath
