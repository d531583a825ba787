#pragma once

// Internal. It is installed only because the transport interface includes it.

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

namespace towpath {

static_assert(std::endian::native == std::endian::little, "the wire formats are little-endian");

using byte_buffer = std::vector<std::byte>;

/// A type with no padding, which therefore travels as its own bytes.
template <class T>
concept wire_scalar = std::has_unique_object_representations_v<T> && !std::is_same_v<T, bool>;

/// Appends fields to a buffer. A string or vector is a 32-bit count followed by its elements.
class wire_writer {
public:
  template <class... Fields>
  void operator()(const Fields&... fields) {
    (put(fields), ...);
  }

  byte_buffer take() { return std::move(bytes_); }

private:
  template <class T>
  void put(const T& field) {
    if constexpr (wire_scalar<T>) {
      append(&field, sizeof field);
    } else {
      put(static_cast<std::uint32_t>(field.size()));
      if constexpr (wire_scalar<typename T::value_type>)
        append(field.data(), field.size() * sizeof field[0]);
      else
        for (const auto& element : field)
          put(element);
    }
  }

  void append(const void* data, std::size_t size) {
    if (size == 0)
      return;
    const auto used = bytes_.size();
    if (bytes_.capacity() < used + size)
      bytes_.reserve(used * 2 + size + 256);
    bytes_.resize(used + size);
    std::memcpy(bytes_.data() + used, data, size);
  }

  byte_buffer bytes_;
};

/// Reads what `wire_writer` wrote. What it allocates is in proportion to the input.
class wire_reader {
public:
  explicit wire_reader(std::span<const std::byte> bytes) : rest_(bytes) {}

  template <class... Fields>
  void operator()(Fields&... fields) {
    (get(fields), ...);
  }

  /// What has not been read.
  std::span<const std::byte> rest() const { return rest_; }

  /// Whether every field so far was there.
  bool ok() const { return ok_; }

  /// Whether every field was there, and nothing is left.
  bool complete() const { return ok_ && rest_.empty(); }

private:
  template <class T>
  void get(T& field) {
    if constexpr (wire_scalar<T>) {
      take(&field, sizeof field);
    } else {
      constexpr bool flat = wire_scalar<typename T::value_type>;
      std::uint32_t count = 0;
      get(count);
      ok_ = ok_ && count <= rest_.size() / (flat ? sizeof field[0] : sizeof count);
      field.resize(ok_ ? count : 0);
      if constexpr (flat)
        take(field.data(), field.size() * sizeof field[0]);
      else
        for (auto& element : field)
          get(element);
    }
  }

  void take(void* into, std::size_t size) {
    ok_ = ok_ && size <= rest_.size();
    if (!ok_ || size == 0)
      return;
    std::memcpy(into, rest_.data(), size);
    rest_ = rest_.subspan(size);
  }

  std::span<const std::byte> rest_;
  bool ok_ = true;
};

} // namespace towpath
