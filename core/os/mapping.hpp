#pragma once

#include <towpath/core/result.hpp>

#include <cstddef>
#include <utility>

namespace towpath {

inline constexpr std::size_t page_size = 4096;
inline constexpr std::size_t huge_page_size = std::size_t{2} << 20U;

/// Owns a range of mapped memory.
class mapping {
public:
  /// Zeroed private memory, which costs nothing until it is touched.
  static result<mapping> anonymous(std::size_t size);

  /// Maps a shared file, aligned for huge pages. A forked child does not inherit the mapping.
  static result<mapping> shared(int fd, std::size_t size, bool writable);

  mapping() = default;
  mapping(mapping&& other) noexcept { *this = std::move(other); }
  mapping& operator=(mapping&& other) noexcept;
  ~mapping();

  /// Extends anonymous memory without copying it. The address may change.
  status grow(std::size_t size);

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }

private:
  mapping(void* data, std::size_t size) : data_(static_cast<std::byte*>(data)), size_(size) {}

  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

} // namespace towpath
