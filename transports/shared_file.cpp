#include <towpath/transports/shared_file.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/thread_pool.hpp>
#include <towpath/core/units.hpp>

#include <atomic>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

// The headers of glibc 2.28 are older than this seal.
#ifndef F_SEAL_FUTURE_WRITE
#define F_SEAL_FUTURE_WRITE 0x10
#endif

namespace towpath {
namespace {

// Linux 6.1's MADV_COLLAPSE, which glibc 2.36 does not name. A memfd has no other way to huge
// pages.
constexpr int collapse_to_huge_pages = 25;

constexpr std::size_t commit_step = 16 * huge_page_size;

bool allocate(int file, std::size_t offset, std::size_t size) {
  int outcome = 0;
  do
    outcome = ::fallocate(file, 0, static_cast<off_t>(offset), static_cast<off_t>(size));
  while (outcome != 0 && errno == EINTR);
  return outcome == 0;
}

status commit(int file, const mapping& memory) {
  std::atomic<int> failure{0};
  const auto steps = divide_up(memory.size(), commit_step);
  parallel_for(steps, static_cast<unsigned>(std::min<std::size_t>(steps, 64)),
               [&](std::size_t step) {
                 const auto begin = step * commit_step;
                 const auto size = std::min(commit_step, memory.size() - begin);
                 // The kernel collapses only a range that has a page, and fills the rest without
                 // copying.
                 for (auto at = begin; at + huge_page_size <= begin + size && failure == 0;
                      at += huge_page_size)
                   if (allocate(file, at, 1)) {
                     memory.data()[at] = std::byte{0};
                     ::madvise(memory.data() + at, huge_page_size, collapse_to_huge_pages);
                   }
                 if (failure == 0 && !allocate(file, begin, size))
                   failure = errno;
               });
  if (failure != 0)
    return fail(errc::out_of_memory, "cannot allocate {} of shared memory: {}",
                format_size(memory.size()), describe_errno(failure));
  return {};
}

} // namespace

result<shared_file> shared_file::create(const char* name, std::size_t size, mode how) {
  shared_file made;
  made.file_ = unique_fd{::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING)};
  if (!made.file_ || ::ftruncate(made.descriptor(), static_cast<off_t>(size)) != 0)
    return fail_errno(errc::out_of_memory, "cannot create {} of shared memory", format_size(size));
  TOWPATH_TRY(memory, mapping::shared(made.descriptor(), size, true));
  made.memory_ = std::move(memory);
  if (how == mode::resident)
    TOWPATH_CHECK(commit(made.descriptor(), made.memory_));
  else
    // Best effort: kernels before 5.1 lack this seal.
    ::fcntl(made.descriptor(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE);
  if (::fcntl(made.descriptor(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
    return fail_errno(errc::io, "cannot seal shared memory");
  return made;
}

result<shared_file> shared_file::attach(unique_fd file, bool writable) {
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  struct stat facts {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(file.get(), &facts) != 0 ||
      facts.st_size <= 0)
    return fail(errc::protocol, "the peer sent a descriptor that is not sealed shared memory");
  TOWPATH_TRY(memory, mapping::shared(file.get(), facts.st_size, writable));
  shared_file attached;
  attached.memory_ = std::move(memory);
  return attached;
}

} // namespace towpath
