#pragma once

#include <towpath/core/dtype.hpp>
#include <towpath/core/result.hpp>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace towpath {

enum class device_kind : std::uint8_t { cpu, cuda };

struct device_id {
  device_kind kind = device_kind::cpu;
  int index = 0;

  bool operator==(const device_id&) const = default;
};

/// "cpu" or "cuda".
std::string_view to_string(device_kind kind);

/// Such as "[8, 16, 128]".
std::string format_shape(std::span<const std::int64_t> shape);

/// Describes a tensor without owning it. Strides count elements, and may be zero or negative.
struct tensor_view {
  static constexpr std::size_t max_rank = 16;

  void* data = nullptr;
  dtype type = dtype::u8;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  device_id device;
  /// On a GPU, the `cudaStream_t` whose work so far comes before a call's. Zero is the default one.
  std::uintptr_t stream = 0;

  /// A view of row-major memory with no gaps.
  static tensor_view contiguous(void* data, dtype type, std::vector<std::int64_t> shape,
                                device_id device = {});

  /// Checks that the fields agree and that no size overflows. The other members assume so.
  status validate() const;

  /// As `validate`, and also refuses a layout in which two elements share an address.
  status validate_writable() const;

  std::int64_t elements() const;

  /// The size that the tensor would have with no gaps.
  std::size_t bytes() const;

  bool is_contiguous() const;

  /// The positions from `begin` up to `end` along `axis`.
  result<tensor_view> slice(std::size_t axis, std::int64_t begin, std::int64_t end) const;

  /// One position along `axis`, without that axis.
  result<tensor_view> select(std::size_t axis, std::int64_t position) const;

  /// The same elements with two axes swapped.
  result<tensor_view> transpose(std::size_t first, std::size_t second) const;
};

} // namespace towpath
