#include <towpath/core/os/mapping.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>

#include <sys/mman.h>

namespace towpath {
namespace {

error refusal(std::size_t size) {
  return fail_errno(errc::out_of_memory, "cannot map {} of memory", format_size(size));
}

} // namespace

result<mapping> mapping::anonymous(std::size_t size) {
  if (size == 0)
    return mapping{};
  auto* data = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED)
    return refusal(size);
  return mapping{data, size};
}

result<mapping> mapping::shared(int fd, std::size_t size, bool writable) {
  const auto length = round_up(size, page_size);
  auto* room = ::mmap(nullptr, length + huge_page_size, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED)
    return refusal(size);
  const auto address = reinterpret_cast<std::uintptr_t>(room);
  const auto lead = round_up(address, huge_page_size) - address;
  mapping aligned{static_cast<std::byte*>(room) + lead, size};
  if (lead != 0)
    ::munmap(room, lead);
  ::munmap(aligned.data_ + length, huge_page_size - lead);
  const int access = writable ? PROT_READ | PROT_WRITE : PROT_READ;
  if (::mmap(aligned.data_, size, access, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
    return refusal(size);
  ::madvise(aligned.data_, size, MADV_DONTFORK);
  ::madvise(aligned.data_, size, MADV_DONTDUMP);
  return aligned;
}

mapping& mapping::operator=(mapping&& other) noexcept {
  const mapping previous{std::exchange(data_, std::exchange(other.data_, nullptr)),
                         std::exchange(size_, std::exchange(other.size_, 0))};
  return *this;
}

mapping::~mapping() {
  if (data_ != nullptr)
    ::munmap(data_, size_);
}

status mapping::grow(std::size_t size) {
  if (data_ == nullptr) {
    TOWPATH_TRY(fresh, anonymous(size));
    *this = std::move(fresh);
  } else {
    auto* moved = ::mremap(data_, size_, size, MREMAP_MAYMOVE);
    if (moved == MAP_FAILED)
      return refusal(size);
    data_ = static_cast<std::byte*>(moved);
    size_ = size;
  }
  // What keeps growing is a large table with random access, where TLB misses dominate.
  if (size >= 2 * huge_page_size)
    ::madvise(data_, size_, MADV_HUGEPAGE);
  return {};
}

} // namespace towpath
