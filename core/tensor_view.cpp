#include <towpath/core/tensor_view.hpp>

#include <towpath/core/copy/overlap.hpp>
#include <towpath/core/fail.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace towpath {
namespace {

// Far more than any address space, and far enough below 2^63 that sums of offsets are safe.
constexpr double largest_span = 0x1p56;

status check_axis(const tensor_view& view, std::size_t axis) {
  TOWPATH_CHECK(view.validate());
  if (axis >= view.shape.size())
    return fail(errc::invalid_argument, "a tensor of shape {} has no axis {}",
                format_shape(view.shape), axis);
  return {};
}

} // namespace

std::string_view to_string(device_kind kind) {
  return kind == device_kind::cpu ? "cpu" : "cuda";
}

std::string format_shape(std::span<const std::int64_t> shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

tensor_view tensor_view::contiguous(void* data, dtype type, std::vector<std::int64_t> shape,
                                    device_id device) {
  std::vector<std::int64_t> strides(shape.size());
  // Unsigned, so that an absurd shape wraps here and is reported by `validate`.
  std::uint64_t stride = 1;
  for (auto axis = shape.size(); axis-- > 0;) {
    strides[axis] = static_cast<std::int64_t>(stride);
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return {data, type, std::move(shape), std::move(strides), device};
}

status tensor_view::validate() const {
  if (size_of(type) == 0)
    return fail(errc::invalid_argument, "the tensor has an unknown dtype");
  if (shape.size() > max_rank)
    return fail(errc::invalid_argument, "the tensor has {} dimensions; the limit is {}",
                shape.size(), max_rank);
  if (shape.size() != strides.size())
    return fail(errc::invalid_argument, "the tensor has {} dimensions but {} strides", shape.size(),
                strides.size());
  const auto element = static_cast<double>(size_of(type));
  double size = element;
  double span = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < 0)
      return fail(errc::invalid_argument, "the shape {} has a negative size", format_shape(shape));
    const auto length = static_cast<double>(std::max<std::int64_t>(shape[axis], 1));
    size *= length;
    span += length * std::abs(static_cast<double>(strides[axis])) * element;
  }
  if (size > largest_span || span > largest_span)
    return fail(errc::invalid_argument, "shape {} with strides {} is larger than any memory",
                format_shape(shape), format_shape(strides));
  if (data == nullptr && elements() != 0)
    return fail(errc::invalid_argument, "the tensor of shape {} has a null pointer",
                format_shape(shape));
  return {};
}

status tensor_view::validate_writable() const {
  TOWPATH_CHECK(validate());
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    if (shape[axis] > 1 && strides[axis] == 0 && elements() != 0)
      return fail(errc::invalid_argument,
                  "cannot write to a tensor that is broadcast along axis {}", axis);
  if (overlaps_itself(*this))
    return fail(errc::invalid_argument,
                "cannot write to a tensor that overlaps itself: shape {} with strides {}; write to "
                "a contiguous one",
                format_shape(shape), format_shape(strides));
  return {};
}

std::int64_t tensor_view::elements() const {
  std::int64_t count = 1;
  for (const auto size : shape)
    count *= size;
  return count;
}

std::size_t tensor_view::bytes() const {
  return static_cast<std::size_t>(elements()) * size_of(type);
}

bool tensor_view::is_contiguous() const {
  std::int64_t expected = 1;
  for (auto axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != expected)
      return elements() == 0;
    expected *= shape[axis];
  }
  return true;
}

result<tensor_view> tensor_view::slice(std::size_t axis, std::int64_t begin,
                                       std::int64_t end) const {
  TOWPATH_CHECK(check_axis(*this, axis));
  if (begin < 0 || begin > end || end > shape[axis])
    return fail(errc::invalid_argument, "positions {} to {} are outside axis {} of shape {}", begin,
                end, axis, format_shape(shape));
  auto part = *this;
  part.shape[axis] = end - begin;
  if (part.elements() != 0)
    part.data = static_cast<std::byte*>(data) +
                begin * strides[axis] * static_cast<std::int64_t>(size_of(type));
  return part;
}

result<tensor_view> tensor_view::select(std::size_t axis, std::int64_t position) const {
  TOWPATH_TRY(part, slice(axis, position, position == INT64_MAX ? -1 : position + 1));
  part.shape.erase(part.shape.begin() + static_cast<std::ptrdiff_t>(axis));
  part.strides.erase(part.strides.begin() + static_cast<std::ptrdiff_t>(axis));
  return std::move(part);
}

result<tensor_view> tensor_view::transpose(std::size_t first, std::size_t second) const {
  TOWPATH_CHECK(check_axis(*this, std::max(first, second)));
  auto swapped = *this;
  std::swap(swapped.shape[first], swapped.shape[second]);
  std::swap(swapped.strides[first], swapped.strides[second]);
  return swapped;
}

} // namespace towpath
