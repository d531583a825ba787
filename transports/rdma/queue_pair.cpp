#include <towpath/transports/rdma/queue_pair.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/random.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/core/units.hpp>

#include <fcntl.h>

#include <algorithm>

namespace towpath::rdma {
namespace {

constexpr std::size_t slot_bytes = 8 * kib;

// The first are for receiving, the rest for sending.
constexpr std::size_t slots_each_way = 16;

// With pieces of `copy_piece_bytes`, this bounds what a stopped transfer still has to drain.
constexpr std::size_t moves_in_flight = 16;

constexpr std::uint64_t move_tag = UINT64_MAX;

// A silent link is given up after six tries of 4.096 µs * 2^16, which is 1.6 s.
constexpr std::uint8_t ack_timeout = 16;
constexpr std::uint8_t retries = 5;

// A peer with no receive posted is retried for ever, which is the frames' flow control.
constexpr std::uint8_t endless_retries = 7;
constexpr std::uint8_t not_ready_pause = 12;

template <class T>
std::shared_ptr<T> owned(T* object, int (*destroy)(T*)) {
  return object == nullptr ? nullptr : std::shared_ptr<T>{object, destroy};
}

std::uint32_t reads_of(const device& card) {
  return std::min(
      {card.limits.max_qp_rd_atom, card.limits.max_qp_init_rd_atom, int{moves_in_flight}});
}

} // namespace

result<std::shared_ptr<queue_pair>> queue_pair::create(const std::shared_ptr<device>& card,
                                                       bool inviter) {
  auto made = std::make_shared<queue_pair>();
  const auto& api = *card->api;
  TOWPATH_TRY(events, poller::create());
  TOWPATH_TRY(buffers, mapping::anonymous(2 * slots_each_way * slot_bytes));
  TOWPATH_TRY(keys, card->cover(buffers.data(), buffers.size(), IBV_ACCESS_LOCAL_WRITE));
  made->card_ = card;
  made->inviter_ = inviter;
  made->poller_ = std::move(events);
  made->buffers_ = std::move(buffers);
  made->buffer_keys_ = std::move(keys);
  made->first_packet_ = static_cast<std::uint32_t>(new_incarnation()) & 0xffffffU;
  made->notifier_ = owned(api.create_comp_channel(card->context.get()), api.destroy_comp_channel);
  if (made->notifier_)
    made->completions_ =
        owned(api.create_cq(card->context.get(), 2 * slots_each_way + moves_in_flight, nullptr,
                            made->notifier_.get(), 0),
              api.destroy_cq);
  ibv_qp_init_attr wanted{.send_cq = made->completions_.get(),
                          .recv_cq = made->completions_.get(),
                          .cap = {slots_each_way + moves_in_flight, slots_each_way, 1, 1, 0},
                          .qp_type = IBV_QPT_RC,
                          .sq_sig_all = 1};
  if (made->completions_)
    made->pair_ = owned(api.create_qp(card->domain.get(), &wanted), api.destroy_qp);
  ibv_qp_attr initial{.qp_state = IBV_QPS_INIT,
                      .qp_access_flags =
                          inviter ? IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE : 0U,
                      .port_num = card->port};
  if (!made->pair_ || ::fcntl(made->notifier_->fd, F_SETFL, O_NONBLOCK) != 0 ||
      ibv_req_notify_cq(made->completions_.get(), 0) != 0 ||
      api.modify_qp(made->pair_.get(), &initial,
                    IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) != 0)
    return fail_errno(errc::unreachable, "cannot create a queue pair on {}", card->name);
  TOWPATH_CHECK(made->poller_.watch(made->notifier_->fd, 0));
  for (std::size_t slot = 0; slot < slots_each_way; ++slot) {
    TOWPATH_CHECK(made->post_receive(slot));
    made->free_send_slots_.push_back(slots_each_way + slot);
  }
  return made;
}

endpoint queue_pair::local() const {
  endpoint ours{{},
                pair_->qp_num,
                first_packet_,
                card_->port_facts.lid,
                card_->port_facts.active_mtu,
                reads_of(*card_)};
  std::ranges::copy(card_->gid.gid.raw, ours.gid.begin());
  return ours;
}

status queue_pair::connect(const endpoint& remote) {
  const auto reads = static_cast<std::uint8_t>(std::min(reads_of(*card_), remote.reads_in_flight));
  ibv_qp_attr facts{};
  facts.qp_state = IBV_QPS_RTR;
  facts.path_mtu = static_cast<ibv_mtu>(
      std::clamp<std::uint32_t>(remote.mtu, IBV_MTU_256, card_->port_facts.active_mtu));
  facts.dest_qp_num = remote.number;
  facts.rq_psn = remote.first_packet;
  facts.max_dest_rd_atomic = reads;
  facts.min_rnr_timer = not_ready_pause;
  facts.ah_attr.dlid = static_cast<std::uint16_t>(remote.lid);
  facts.ah_attr.port_num = card_->port;
  facts.ah_attr.is_global = card_->port_facts.link_layer == IBV_LINK_LAYER_ETHERNET ? 1 : 0;
  facts.ah_attr.grh.sgid_index = static_cast<std::uint8_t>(card_->gid.gid_index);
  facts.ah_attr.grh.hop_limit = 64;
  std::ranges::copy(remote.gid, facts.ah_attr.grh.dgid.raw);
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

status queue_pair::probe() {
  const std::lock_guard lock{mutex_};
  const auto slot = free_send_slots_.back();
  TOWPATH_CHECK(post({.wr_id = slot, .opcode = IBV_WR_SEND}, {}));
  free_send_slots_.pop_back();
  return {};
}

bool queue_pair::proven() {
  const std::lock_guard lock{mutex_};
  return proven_;
}

bool queue_pair::sending() {
  const std::lock_guard lock{mutex_};
  return !broken_ && free_send_slots_.size() != slots_each_way;
}

status queue_pair::send(const frame& content) {
  const std::lock_guard lock{mutex_};
  if (broken_)
    return closed_channel();
  TOWPATH_CHECK(outbox_.push(content));
  return flush_frames();
}

status queue_pair::move(transfer_direction direction, std::span<const one_sided_piece> pieces,
                        const std::function<bool()>& stopped) {
  std::unique_lock lock{mutex_};
  std::uint64_t our_last = 0;
  const auto post_all = [&]() -> status {
    for (const auto& piece : pieces) {
      const byte_range whole{0, piece.size};
      for (std::size_t index = 0; index < whole.pieces(); ++index) {
        progress_.wait(
            lock, [this] { return broken_ || moves_posted_ - moves_ended_ < moves_in_flight; });
        if (broken_)
          return *broken_;
        if (stopped && stopped())
          return transfer_stopped();
        const auto part = whole.piece(index);
        ibv_send_wr work{.wr_id = move_tag,
                         .opcode = direction == transfer_direction::read ? IBV_WR_RDMA_READ
                                                                         : IBV_WR_RDMA_WRITE};
        work.wr.rdma = {piece.remote + part.begin, piece.remote_key};
        TOWPATH_CHECK(post(work, {reinterpret_cast<std::uintptr_t>(piece.local + part.begin),
                                  static_cast<std::uint32_t>(part.size()), piece.local_key}));
        our_last = ++moves_posted_;
      }
    }
    return {};
  };
  auto posted = post_all();
  progress_.wait(lock, [&] { return moves_ended_ >= our_last; });
  return broken_ ? *broken_ : posted;
}

status queue_pair::serve(time_point deadline, const std::function<void(frame)>& deliver) {
  poller_.wait(deadline);
  ibv_cq* signalled = nullptr;
  void* unused = nullptr;
  while (card_->api->get_cq_event(notifier_.get(), &signalled, &unused) == 0)
    card_->api->ack_cq_events(signalled, 1);
  ibv_req_notify_cq(completions_.get(), 0);

  std::unique_lock lock{mutex_};
  for (ibv_wc done{}; ibv_poll_cq(completions_.get(), 1, &done) > 0;)
    complete(done);
  progress_.notify_all();
  auto outcome = broken_ ? *broken_ : flush_frames();
  while (outcome && !unposted_receives_.empty() &&
         (!inviter_ || outbox_.backlog() <= unread_reply_limit)) {
    outcome = post_receive(unposted_receives_.back());
    unposted_receives_.pop_back();
  }
  lock.unlock();
  // Without a taker, frames stay for the next call.
  while (deliver) {
    TOWPATH_TRY(next, inbox_.pop());
    if (!next)
      break;
    deliver(std::move(*next));
  }
  return outcome;
}

void queue_pair::drain(const error& reason) {
  ibv_qp_attr ending{.qp_state = IBV_QPS_ERR};
  std::unique_lock lock{mutex_};
  if (!broken_)
    broken_ = reason;
  progress_.notify_all();
  card_->api->modify_qp(pair_.get(), &ending, IBV_QP_STATE);
  while (moves_ended_ != moves_posted_) {
    lock.unlock();
    static_cast<void>(serve(steady_clock::now() + std::chrono::milliseconds{10}, {}));
    lock.lock();
  }
}

status queue_pair::post_receive(std::size_t slot) {
  ibv_sge piece{reinterpret_cast<std::uintptr_t>(slot_at(slot)), slot_bytes, buffer_keys_->lkey};
  ibv_recv_wr work{.wr_id = slot, .sg_list = &piece, .num_sge = 1};
  ibv_recv_wr* refused = nullptr;
  if (const auto failure = ibv_post_recv(pair_.get(), &work, &refused); failure != 0)
    return fail(errc::io, "cannot post a receive: {}", describe_errno(failure));
  return {};
}

status queue_pair::post(ibv_send_wr work, ibv_sge piece) {
  work.sg_list = &piece;
  work.num_sge = piece.length == 0 ? 0 : 1;
  ibv_send_wr* refused = nullptr;
  if (const auto failure = ibv_post_send(pair_.get(), &work, &refused); failure != 0)
    return fail(errc::io, "cannot post to the send queue: {}", describe_errno(failure));
  return {};
}

status queue_pair::flush_frames() {
  while (outbox_.backlog() != 0 && !free_send_slots_.empty()) {
    const auto slot = free_send_slots_.back();
    std::uint32_t size = 0;
    for (auto next = outbox_.next(); !next.empty() && size < slot_bytes; next = outbox_.next()) {
      const auto count = std::min(next.size(), slot_bytes - size);
      std::memcpy(slot_at(slot) + size, next.data(), count);
      outbox_.advance(count);
      size += static_cast<std::uint32_t>(count);
    }
    TOWPATH_CHECK(
        post({.wr_id = slot, .opcode = IBV_WR_SEND},
             {reinterpret_cast<std::uintptr_t>(slot_at(slot)), size, buffer_keys_->lkey}));
    free_send_slots_.pop_back();
  }
  return {};
}

void queue_pair::complete(const ibv_wc& done) {
  if (done.status != IBV_WC_SUCCESS && !broken_)
    // Only silence condemns the link. A withdrawn tensor also breaks the pair, and a new one works.
    broken_ = fail(done.status == IBV_WC_RETRY_EXC_ERR ? errc::unreachable : errc::io,
                   "the RDMA connection on {} failed: {}", card_->name,
                   card_->api->wc_status_str(done.status));
  proven_ = proven_ || done.status == IBV_WC_SUCCESS;
  if (done.wr_id == move_tag) {
    ++moves_ended_;
  } else if (done.wr_id >= slots_each_way) {
    free_send_slots_.push_back(done.wr_id);
  } else if (done.status == IBV_WC_SUCCESS) {
    inbox_.feed({slot_at(done.wr_id), done.byte_len});
    unposted_receives_.push_back(done.wr_id);
  }
}

std::byte* queue_pair::slot_at(std::size_t slot) const {
  return buffers_.data() + slot * slot_bytes;
}

} // namespace towpath::rdma
