#pragma once

#include <towpath/core/error.hpp>

#include <optional>
#include <type_traits>
#include <utility>

namespace towpath {

namespace detail {
[[noreturn]] void abort_on_unchecked(const error& failure);
} // namespace detail

/// A value or an error. Reading the value of a failed result prints the error and aborts.
template <class T>
class [[nodiscard]] result {
public:
  /// Holds an `internal` error.
  result() = default;

  template <class From = T>
  requires std::is_convertible_v<From, T> result(From&& value)
      : value_(std::in_place, std::forward<From>(value)) {}

  result(towpath::error failure) : failure_(std::move(failure)) {}

  explicit operator bool() const noexcept { return value_.has_value(); }

  T& operator*() & { return checked(*this); }
  const T& operator*() const& { return checked(*this); }
  T&& operator*() && { return std::move(checked(*this)); }
  T* operator->() { return &checked(*this); }
  const T* operator->() const { return &checked(*this); }

  /// Meaningful only after a failure.
  const towpath::error& error() const noexcept { return failure_; }

private:
  template <class Self>
  static auto& checked(Self& self) {
    if (!self.value_)
      detail::abort_on_unchecked(self.failure_);
    return *self.value_;
  }

  std::optional<T> value_;
  towpath::error failure_;
};

/// Success or an error.
class [[nodiscard]] status {
public:
  /// Success.
  status() = default;

  status(towpath::error failure) : failed_(true), failure_(std::move(failure)) {}

  explicit operator bool() const noexcept { return !failed_; }

  /// Meaningful only after a failure.
  const towpath::error& error() const noexcept { return failure_; }

private:
  bool failed_ = false;
  towpath::error failure_;
};

} // namespace towpath
