#pragma once

#include <towpath/core/gpu/port.hpp>

namespace towpath::nccl {

/// One end of a channel's communicator, with a buffer that all its bytes pass through. So a peer
/// that hangs never holds up a caller's tensor. Destroying it aborts what is under way.
class gpu_pair {
public:
  static constexpr std::uint64_t buffer_bytes = std::uint64_t{32} << 20U;

  /// Does not wait for the peer.
  static result<std::unique_ptr<gpu_pair>> start(gpu::port& way, std::span<const std::byte> id,
                                                 int rank);

  gpu_pair() = default;
  gpu_pair(const gpu_pair&) = delete;
  gpu_pair& operator=(const gpu_pair&) = delete;
  ~gpu_pair();

  gpu::address buffer() const { return buffer_; }

  /// After a failure of any of these, the pair is of no further use.
  status wait_until_ready(const gpu::stop_check& give_up);
  status send(std::size_t size, const gpu::stop_check& give_up);
  status receive(std::size_t size, const gpu::stop_check& give_up);

private:
  status finish(const gpu::stop_check& give_up);

  std::shared_ptr<gpu::lane> lane_;
  gpu::address buffer_ = 0;
  std::unique_ptr<gpu::communicator> peer_;
};

} // namespace towpath::nccl
