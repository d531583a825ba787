#pragma once

#include <towpath/core/os/mapping.hpp>
#include <towpath/core/wire.hpp>

#include <memory>

#include <sys/mman.h>

namespace towpath {

/// As `reserve`, and asks for huge pages. A large allocation is fresh from the kernel, and taking
/// its small pages one by one costs more than filling them.
inline void reserve_in_huge_pages(byte_buffer& buffer, std::size_t size) {
  buffer.reserve(size);
  void* first = buffer.data();
  if (std::align(huge_page_size, huge_page_size, first, size) != nullptr)
    ::madvise(first, size / huge_page_size * huge_page_size, MADV_HUGEPAGE);
}

} // namespace towpath
