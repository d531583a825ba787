#pragma once

// Internal. It is installed only because the transport interface includes it.

#include <towpath/core/tensor_view.hpp>

#include <functional>
#include <memory>

namespace towpath::gpu {

class event;
class port;

using stop_check = std::function<bool()>;

/// An operation's way to its tensors on a GPU. It is empty if they are all on the CPU.
struct access {
  std::shared_ptr<port> way;
  /// The end of the caller's own work on them.
  std::vector<std::shared_ptr<event>> ready;

  explicit operator bool() const { return way != nullptr; }

  /// Waits on the host, since a stream that waited could not be stopped at a deadline.
  status wait_until_ready(const stop_check& stopped) const;
  bool is_ready() const;

  /// Takes in one more tensor, on the thread and at the time of the caller's call. Fails if it is
  /// on a second GPU.
  status add(const tensor_view& tensor);

  /// The streams that `ready` covers.
  std::vector<std::uintptr_t> streams;
};

inline bool holds(const tensor_view& tensor) {
  return tensor.device.kind != device_kind::cpu;
}

} // namespace towpath::gpu
