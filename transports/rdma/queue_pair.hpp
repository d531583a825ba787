#pragma once

#include <towpath/transports/rdma/device.hpp>

namespace towpath::rdma {

/// What one side needs to know of the other's queue pair.
struct endpoint {
  gid address{};
  std::uint32_t number = 0;
  std::uint32_t first_packet = 0;
  std::uint32_t lid = 0;
  std::uint32_t mtu = 0;
  std::uint32_t reads_in_flight = 0;
};

/// One end of a reliable connection. Once it is destroyed, the card touches no memory for it.
class queue_pair {
public:
  struct shape {
    std::uint32_t sends = 1;
    std::uint32_t receives = 1;
    /// Whether the peer may read and write.
    bool serves = false;
  };

  static result<queue_pair> create(const device& card, const route& way, ibv_cq& completions,
                                   const shape& wanted);

  endpoint local() const;

  /// `global` asks for a routing header in each packet, which RoCE always has.
  status connect(const endpoint& remote, bool global);

  /// Posts all of `work` with one ring of the card's doorbell.
  status post(std::span<ibv_send_wr> work);
  status post_receive(std::uint64_t id, ibv_sge into);

  /// Ends all work. What had succeeded until then is in the completion queue.
  void flush();

private:
  const device* card_ = nullptr;
  route way_;
  std::shared_ptr<ibv_qp> pair_;
  std::uint32_t first_packet_ = 0;
};

} // namespace towpath::rdma
