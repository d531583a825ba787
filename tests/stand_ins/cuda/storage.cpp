#include "memory.hpp"

#include <fmt/core.h>

#include <fstream>
#include <random>

#include <fcntl.h>
#include <sys/mman.h>

namespace towpath::stand_in {
namespace {

constexpr std::uint64_t gpu_capacity = std::uint64_t{16} << 30U;

/// Filling all of a larger allocation would only cost time.
constexpr std::size_t max_filled = std::size_t{16} << 20U;

constexpr off_t max_processes = off_t{1} << 22U;

struct own_file {
  int descriptor = -1;
  std::uint64_t size = 0;
  std::array<std::uint64_t, 2> used{};
} own;

std::size_t length_of(const storage_name& name) {
  return page_bytes + whole_pages(name.size);
}

unique_fd reopen(const storage_name& name) {
  const auto path = fmt::format("/proc/{}/fd/{}", name.process, name.descriptor);
  return unique_fd{::open(path.c_str(), O_RDWR | O_CLOEXEC)};
}

/// An importer holds a read lock for as long as its mapping lives, so the kernel drops it when that
/// process dies. Each allocation has a range for locks, with a byte for each process id.
struct flock lock_on(const storage_name& name, short type, off_t first_process, off_t processes) {
  return {.l_type = type,
          .l_whence = SEEK_SET,
          .l_start = off_t(name.offset / page_bytes) * max_processes + first_process,
          .l_len = processes};
}

/// A process that exits loses its memory first, and may close its sockets before its locks.
bool has_memory(off_t process) {
  std::size_t pages = 0;
  std::ifstream{fmt::format("/proc/{}/statm", process)} >> pages;
  return pages != 0;
}

bool is_open_in(const storage_name& name, off_t first_process, off_t end) {
  auto lock = lock_on(name, F_WRLCK, first_process, end - first_process);
  if (first_process == end || ::fcntl(own.descriptor, F_OFD_GETLK, &lock) != 0 ||
      lock.l_type == F_UNLCK)
    return false;
  const auto holder = lock.l_start % max_processes;
  return has_memory(holder) || is_open_in(name, first_process, holder) ||
         is_open_in(name, holder + 1, end);
}

} // namespace

storage::storage(std::size_t size, int gpu) : owned_(true) {
  decline_if(size > gpu_capacity - own.used.at(gpu), CUDA_ERROR_OUT_OF_MEMORY);
  if (own.descriptor < 0)
    own.descriptor = ::memfd_create("gpu", MFD_CLOEXEC);
  std::random_device random;
  name_ = {std::uint64_t{random()} << 32U | random() | 1U,
           own.size,
           size,
           ::getpid(),
           own.descriptor,
           gpu};
  own.size += length_of(name_);
  decline_if(::ftruncate(own.descriptor, off_t(own.size)) != 0, CUDA_ERROR_OUT_OF_MEMORY);
  map(own.descriptor);
  own.used.at(gpu) += size;
  std::memcpy(mapped_, &name_.stamp, sizeof name_.stamp);
  std::memset(bytes(), 0xcd, std::min(size, max_filled));
}

storage::storage(const storage_name& theirs) : name_(theirs), owned_(false) {
  const auto file = reopen(name_);
  std::uint64_t stamp = 0;
  auto lock = lock_on(name_, F_RDLCK, ::getpid(), 1);
  decline_if(!file || ::fcntl(file.get(), F_OFD_SETLK, &lock) != 0 ||
                 ::pread(file.get(), &stamp, sizeof stamp, off_t(name_.offset)) != sizeof stamp ||
                 stamp != name_.stamp,
             CUDA_ERROR_INVALID_HANDLE);
  map(file.get());
}

storage::~storage() {
  ::munmap(mapped_, length_of(name_));
  if (!owned_)
    return;
  ::fallocate(own.descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, off_t(name_.offset),
              off_t(length_of(name_)));
  own.used.at(name_.gpu) -= name_.size;
}

void storage::map(int descriptor) {
  auto* start = ::mmap(nullptr, length_of(name_), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor,
                       off_t(name_.offset));
  decline_if(start == MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  ::madvise(start, length_of(name_), MADV_DONTFORK);
  mapped_ = static_cast<std::byte*>(start);
}

bool storage::was_freed() const {
  return std::memcmp(mapped_, &name_.stamp, sizeof name_.stamp) != 0;
}

bool storage::is_open_elsewhere() const {
  return is_open_in(name_, 0, max_processes);
}

unique_fd storage::open_at(std::uint64_t byte) const {
  auto file = reopen(name_);
  decline_if(::lseek(file.get(), off_t(name_.offset + page_bytes + byte), SEEK_SET) < 0,
             CUDA_ERROR_OUT_OF_MEMORY);
  return file;
}

} // namespace towpath::stand_in
