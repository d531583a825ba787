#pragma once

#include <towpath/transports/nccl/gpu_pair.hpp>
#include <towpath/transports/transport.hpp>

#include <atomic>

namespace towpath::nccl {

/// The `call` of the notices that links exchange. docs/formats.md describes them.
inline constexpr std::uint64_t own_call = UINT64_MAX;

/// One channel's communicator. The end that dialed asks for a piece at a time, and the other sends
/// it. Thread-safe.
class link : public std::enable_shared_from_this<link> {
public:
  link(transport& channels, channel_id channel, gpu::port& own, bool dialed)
      : channels_(channels), channel_(channel), own_(own), dialed_(dialed) {}

  exposure expose(const tensor_view& tensor);
  status pull(const pull_request& request, const gpu::stop_check& stopped);

  /// Does not block. Returns the work that the notice asks for, which does, or nothing.
  std::function<void()> on_notice(const byte_buffer& payload);

  /// Has all that waits give up.
  void mark_closed() { closed_ = true; }

  /// Blocks until the communicator has been aborted.
  void release();

private:
  struct message;

  struct exposed_tensor {
    /// Held while the GPU reads the tensor.
    std::mutex reading;
    std::optional<tensor_view> tensor;
  };

  void serve(const message& got);
  status accept(const message& got);
  status gather(const message& got);
  status connect(const gpu::stop_check& stopped);
  status receive(const message& wanted, const gpu::stop_check& stopped);
  void forget_answer();
  std::optional<status> await_answer(const gpu::stop_check& give_up);
  status tell(const message& content);
  error abort(const error& cause);
  gpu::stop_check closed_or_after(duration time) const;

  transport& channels_;
  channel_id channel_;
  gpu::port& own_;
  bool dialed_;
  std::atomic<bool> closed_{false};
  std::atomic<bool> asked_{false};

  /// Held for a whole exchange, and guards the next three.
  std::mutex turn_;
  std::unique_ptr<gpu_pair> pair_;
  bool connected_ = false;
  /// Why this channel will never have a communicator.
  status refusal_;

  std::mutex mutex_;
  std::optional<status> answer_;
  std::uint64_t last_region_ = 0;
  std::map<std::uint64_t, std::shared_ptr<exposed_tensor>> exposed_;
};

} // namespace towpath::nccl
