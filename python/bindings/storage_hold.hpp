#pragma once

#include <towpath/python/bindings/common.hpp>

namespace towpath::python {

/// While it lives, the storages of these torch tensors refuse `resize_`. FSDP frees a parameter
/// that way, however many references it has, and torch's own way to forbid that cannot be undone.
class storage_hold {
public:
  storage_hold() = default;
  explicit storage_hold(const std::vector<tensor>& tensors);
  storage_hold(storage_hold&&) noexcept = default;
  ~storage_hold();

private:
  /// A storage's attributes, and the guard that is among them.
  std::vector<std::pair<nb::object, nb::object>> guarded_;
};

} // namespace towpath::python
