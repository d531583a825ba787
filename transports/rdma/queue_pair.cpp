#include <towpath/transports/rdma/queue_pair.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/random.hpp>

#include <algorithm>

namespace towpath::rdma {
namespace {

// The most that NVIDIA's cards take.
constexpr int max_reads_on_the_wire = 16;

// A silent link is given up after six tries of 4.096 µs * 2^16, which is 1.6 s. That is short, but
// its work then moves to another card or to TCP, and the link is dialed again.
constexpr std::uint8_t ack_timeout = 16;
constexpr std::uint8_t retries = 5;

// A peer with no receive posted is retried for ever, which is the frames' flow control.
constexpr std::uint8_t endless_retries = 7;
constexpr std::uint8_t not_ready_pause = 12;

std::uint32_t reads_of(const device& card) {
  return std::min(
      {card.limits.max_qp_rd_atom, card.limits.max_qp_init_rd_atom, max_reads_on_the_wire});
}

} // namespace

result<queue_pair> queue_pair::create(const device& card, const route& way, ibv_cq& completions,
                                      const shape& wanted) {
  queue_pair made;
  made.card_ = &card;
  made.way_ = way;
  made.first_packet_ = static_cast<std::uint32_t>(new_incarnation()) & 0xffffffU;
  ibv_qp_init_attr sizes{.send_cq = &completions,
                         .recv_cq = &completions,
                         .cap = {wanted.sends, wanted.receives, 1, 1, 0},
                         .qp_type = IBV_QPT_RC};
  made.pair_ = owned(card.api->create_qp(card.domain.get(), &sizes), card.api->destroy_qp);
  ibv_qp_attr initial{.qp_state = IBV_QPS_INIT,
                      .qp_access_flags =
                          wanted.serves ? IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE : 0U,
                      .pkey_index = static_cast<std::uint16_t>(card.settings.pkey_index),
                      .port_num = way.port};
  const int failure = !made.pair_ ? errno
                                  : card.api->modify_qp(made.pair_.get(), &initial,
                                                        IBV_QP_STATE | IBV_QP_PKEY_INDEX |
                                                            IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  if (!made.pair_ || failure != 0)
    return fail(errc::unreachable, "cannot create a queue pair on {}: {}", card.name,
                describe_errno(failure));
  return made;
}

endpoint queue_pair::local() const {
  return {way_.address,   pair_->qp_num,         first_packet_,
          way_.facts.lid, way_.facts.active_mtu, reads_of(*card_)};
}

status queue_pair::connect(const endpoint& remote, bool global) {
  const auto& settings = card_->settings;
  const auto reads = static_cast<std::uint8_t>(std::min(reads_of(*card_), remote.reads_in_flight));
  ibv_qp_attr facts{};
  facts.qp_state = IBV_QPS_RTR;
  facts.path_mtu = static_cast<ibv_mtu>(
      std::clamp<std::uint32_t>(remote.mtu, IBV_MTU_256, way_.facts.active_mtu));
  facts.dest_qp_num = remote.number;
  facts.rq_psn = remote.first_packet;
  facts.max_dest_rd_atomic = reads;
  facts.min_rnr_timer = not_ready_pause;
  facts.ah_attr.dlid = static_cast<std::uint16_t>(remote.lid);
  facts.ah_attr.sl = static_cast<std::uint8_t>(settings.service_level);
  facts.ah_attr.port_num = way_.port;
  facts.ah_attr.is_global = global ? 1 : 0;
  facts.ah_attr.grh.sgid_index = way_.gid_index;
  facts.ah_attr.grh.hop_limit = 64;
  facts.ah_attr.grh.traffic_class = static_cast<std::uint8_t>(settings.traffic_class);
  std::ranges::copy(remote.address, facts.ah_attr.grh.dgid.raw);
  auto failure =
      card_->api->modify_qp(pair_.get(), &facts,
                            IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  facts.qp_state = IBV_QPS_RTS;
  facts.sq_psn = first_packet_;
  facts.timeout = ack_timeout;
  facts.retry_cnt = retries;
  facts.rnr_retry = endless_retries;
  facts.max_rd_atomic = reads;
  if (failure == 0)
    failure =
        card_->api->modify_qp(pair_.get(), &facts,
                              IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                  IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
  if (failure != 0)
    return fail(errc::unreachable, "{} has no route to the peer: {}", card_->name,
                describe_errno(failure));
  return {};
}

status queue_pair::post(std::span<ibv_send_wr> work) {
  for (std::size_t at = 0; at < work.size(); ++at)
    work[at].next = at + 1 < work.size() ? &work[at + 1] : nullptr;
  ibv_send_wr* refused = nullptr;
  if (const auto failure = ibv_post_send(pair_.get(), work.data(), &refused); failure != 0)
    return fail(errc::io, "cannot post to the send queue of {}: {}", card_->name,
                describe_errno(failure));
  return {};
}

status queue_pair::post_receive(std::uint64_t id, ibv_sge into) {
  ibv_recv_wr work{.wr_id = id, .sg_list = &into, .num_sge = 1};
  ibv_recv_wr* refused = nullptr;
  if (const auto failure = ibv_post_recv(pair_.get(), &work, &refused); failure != 0)
    return fail(errc::io, "cannot post a receive to {}: {}", card_->name, describe_errno(failure));
  return {};
}

void queue_pair::flush() {
  ibv_qp_attr ending{.qp_state = IBV_QPS_ERR};
  card_->api->modify_qp(pair_.get(), &ending, IBV_QP_STATE);
}

} // namespace towpath::rdma
