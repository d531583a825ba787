#include <towpath/transports/rdma/rail.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>

#include <arpa/inet.h>
#include <fcntl.h>

#include <algorithm>

namespace towpath::rdma {
namespace {

// These bound what a stopped transfer still has to drain on one rail.
constexpr std::uint64_t max_bytes_in_flight = 16 * mib;
constexpr int max_requests_in_flight = 1024;

constexpr std::uint32_t packets_per_signal = 4;

/// A request's id is its kind, and above that a slot or a count.
enum class work_kind : std::uint64_t { receive, packet, probe, move };
constexpr std::uint64_t kinds = 4;

std::uint64_t id_of(work_kind kind, std::uint64_t number = 0) {
  return number * kinds + static_cast<std::uint64_t>(kind);
}

bool needs_header(const route& way) {
  return way.is_ethernet() || (way.facts.flags & IBV_QPF_GRH_REQUIRED) != 0;
}

bool in_one_subnet(const gid& ours, const gid& theirs) {
  return std::equal(ours.begin(), ours.begin() + 8, theirs.begin());
}

bool is_refusal(ibv_wc_status outcome) {
  return outcome == IBV_WC_REM_ACCESS_ERR || outcome == IBV_WC_REM_INV_REQ_ERR ||
         outcome == IBV_WC_REM_OP_ERR;
}

} // namespace

result<std::unique_ptr<rail>> rail::create(const card_list& cards, const role& wanted,
                                           const gid* peer) {
  auto made = std::make_unique<rail>();
  made->card_ = cards[wanted.cards.local];
  made->role_ = wanted;
  const auto way = made->card_->find_route(peer);
  if (!way)
    return about(made->name(), way.error());
  made->way_ = *way;
  TOWPATH_TRY(buffers, mapping::anonymous(packet::max_bytes * 2 * slots + page_size));
  made->buffers_ = std::move(buffers);
  TOWPATH_TRY(keys, made->card_->register_memory({made->buffers_.data(), made->buffers_.size()},
                                                 IBV_ACCESS_LOCAL_WRITE));
  made->buffer_keys_ = std::move(keys);
  TOWPATH_CHECK(made->open_queues(*way));
  for (std::uint32_t slot = 0; slot < slots; ++slot)
    made->unposted_receives_.push_back(slot);
  made->renew_receives();
  if (made->failure_)
    return *made->failure_;
  return made;
}

status rail::open_queues(const route& way) {
  const auto& api = *card_->api;
  // The one more is for the probe.
  constexpr std::uint32_t packets = slots + 1;
  const std::uint32_t moves =
      role_.inviter ? 1 : std::min(max_requests_in_flight, card_->limits.max_qp_wr - int{packets});
  max_requests_ = moves;
  notifier_ = owned(api.create_comp_channel(card_->context.get()), api.destroy_comp_channel);
  // When a queue pair fails, every request makes a completion.
  if (notifier_)
    completions_ =
        owned(api.create_cq(card_->context.get(), static_cast<int>(slots + packets + moves),
                            nullptr, notifier_.get(), 0),
              api.destroy_cq);
  if (!completions_ || ::fcntl(notifier_->fd, F_SETFL, O_NONBLOCK) != 0)
    return fail_errno(errc::unreachable, "cannot create a completion queue on {}", name());
  TOWPATH_TRY(first, queue_pair::create(*card_, way, *completions_,
                                        {packets + (role_.one_pair ? moves : 0), slots,
                                         role_.inviter && role_.one_pair}));
  frames_ = std::move(first);
  if (role_.one_pair)
    return {};
  TOWPATH_TRY(second, queue_pair::create(*card_, way, *completions_, {moves, 1, role_.inviter}));
  moves_ = std::move(second);
  return {};
}

rail_end rail::local() const {
  const auto moves = moves_ ? moves_->local() : endpoint{};
  return {frames_->local(), moves.number, moves.first_packet, needs_header(way_) ? 1U : 0U};
}

status rail::connect(const rail_end& remote) {
  const bool global = needs_header(way_) || remote.needs_header != 0 ||
                      !in_one_subnet(way_.address, remote.frames.address);
  TOWPATH_CHECK(frames_->connect(remote.frames, global));
  if (moves_) {
    auto second = remote.frames;
    second.number = remote.moves_number;
    second.first_packet = remote.moves_first_packet;
    TOWPATH_CHECK(moves_->connect(second, global));
  }
  ibv_send_wr probe{
      .wr_id = id_of(work_kind::probe), .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
  return role_.inviter ? status{} : frames_->post({&probe, 1});
}

void rail::fail_with(const error& reason) {
  if (!failure_)
    failure_ = reason;
}

void rail::check(const status& outcome) {
  if (!outcome)
    fail_with(outcome.error());
}

void rail::arm() {
  armed_ = armed_ || ibv_req_notify_cq(completions_.get(), 0) == 0;
}

void rail::take_events() {
  ibv_cq* signalled = nullptr;
  void* unused = nullptr;
  while (card_->api->get_cq_event(notifier_.get(), &signalled, &unused) == 0) {
    card_->api->ack_cq_events(signalled, 1);
    armed_ = false;
  }
}

bool rail::poll(frame_sequence& frames) {
  std::array<ibv_wc, 32> some;
  const int count = ibv_poll_cq(completions_.get(), static_cast<int>(some.size()), some.data());
  if (count < 0)
    fail_with(fail(errc::io, "the completion queue of {} has failed", name()));
  for (int at = 0; at < count; ++at)
    complete(some[at], frames);
  return count > 0;
}

void rail::complete(const ibv_wc& done, frame_sequence& frames) {
  if (done.status != IBV_WC_SUCCESS) {
    refused_ = refused_ || is_refusal(done.status);
    // Only silence condemns the link. After any other failure, a new connection may work.
    return fail_with(fail(done.status == IBV_WC_RETRY_EXC_ERR ? errc::unreachable : errc::io,
                          "the RDMA connection on {} failed: {}", name(),
                          card_->api->wc_status_str(done.status)));
  }
  proven_ = true;
  const auto number = done.wr_id / kinds;
  switch (static_cast<work_kind>(done.wr_id % kinds)) {
  case work_kind::receive:
    frames.receive((done.wc_flags & IBV_WC_WITH_IMM) != 0 ? std::optional{ntohl(done.imm_data)}
                                                          : std::nullopt,
                   {buffers_.data() + number * packet::max_bytes, done.byte_len});
    unposted_receives_.push_back(static_cast<std::uint32_t>(number));
    break;
  case work_kind::packet:
    packets_confirmed_ = number;
    break;
  case work_kind::probe:
    break;
  case work_kind::move:
    requests_in_flight_ -= in_flight_.front().requests();
    bytes_in_flight_ -= in_flight_.front().bytes;
    --in_flight_.front().order->open_chunks;
    in_flight_.pop_front();
    last_progress_ = steady_clock::now();
    break;
  }
}

void rail::send(frame_sequence& frames) {
  std::array<ibv_send_wr, slots> work;
  std::array<ibv_sge, slots> pieces;
  std::size_t count = 0;
  for (; frames.has_packets() && packets_posted_ - packets_confirmed_ < slots; ++count) {
    const auto slot = packets_posted_ % slots;
    const auto [number, size] = packets_[slot] =
        frames.fill(buffers_.data() + (slots + slot) * packet::max_bytes);
    pieces[count] = slot_at(slots + slot, size);
    work[count] = {.wr_id = id_of(work_kind::packet, ++packets_posted_),
                   .sg_list = &pieces[count],
                   .num_sge = 1,
                   .opcode = IBV_WR_SEND_WITH_IMM,
                   .send_flags = count % packets_per_signal == packets_per_signal - 1
                                     ? unsigned{IBV_SEND_SIGNALED}
                                     : 0U};
    work[count].imm_data = htonl(number);
  }
  if (count == 0)
    return;
  work[count - 1].send_flags = IBV_SEND_SIGNALED;
  check(frames_->post({work.data(), count}));
}

void rail::renew_receives() {
  for (; !unposted_receives_.empty() && !failure_; unposted_receives_.pop_back())
    check(frames_->post_receive(id_of(work_kind::receive, unposted_receives_.back()),
                                slot_at(unposted_receives_.back(), packet::max_bytes)));
}

bool rail::has_room_for(const chunk& work) const {
  return requests_in_flight_ + work.requests() <= max_requests_ &&
         bytes_in_flight_ + work.bytes <= max_bytes_in_flight;
}

void rail::post(const chunk& work) {
  const auto& order = *work.order;
  std::array<ibv_send_wr, chunk::max_pieces + 1> requests;
  std::array<ibv_sge, chunk::max_pieces + 1> pieces;
  std::size_t count = 0;
  const auto add = [&](ibv_wr_opcode verb, ibv_sge ours, const remote_place& place,
                       std::uint64_t address) {
    pieces[count] = ours;
    requests[count] = {
        .wr_id = id_of(work_kind::move), .sg_list = &pieces[count], .num_sge = 1, .opcode = verb};
    requests[count++].wr.rdma = {address, static_cast<std::uint32_t>(place.keys[cards().remote])};
  };
  const auto key = order.local->registrations[cards().local]->lkey;
  for (const auto& piece : work.pieces)
    add(order.direction == transfer_direction::read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
        {gpu::address_of(piece.local), piece.size, key}, *order.remote, piece.remote);
  if (order.fence != nullptr)
    add(IBV_WR_RDMA_READ, slot_at(std::size_t{2} * slots, sizeof(std::uint64_t)), *order.fence,
        order.fence->address);
  requests[count - 1].send_flags = IBV_SEND_SIGNALED;
  if (in_flight_.empty())
    last_progress_ = steady_clock::now();
  in_flight_.push_back(work);
  requests_in_flight_ += count;
  bytes_in_flight_ += work.bytes;
  bytes_posted_ += work.bytes;
  check((moves_ ? *moves_ : *frames_).post({requests.data(), count}));
}

void rail::shut(frame_sequence& frames) {
  frames_->flush();
  if (moves_)
    moves_->flush();
  // A packet that the card has acknowledged will not be sent again, so it must be taken now.
  while (poll(frames)) {
  }
  frames_.reset();
  moves_.reset();
  std::vector<packet> unconfirmed;
  for (; packets_confirmed_ != packets_posted_; ++packets_confirmed_) {
    const auto slot = packets_confirmed_ % slots;
    const auto* bytes = buffers_.data() + (slots + slot) * packet::max_bytes;
    unconfirmed.push_back({packets_[slot].number, {bytes, bytes + packets_[slot].size}});
  }
  frames.send_again(std::move(unconfirmed));
}

ibv_sge rail::slot_at(std::size_t index, std::uint32_t size) const {
  return {gpu::address_of(buffers_.data() + index * packet::max_bytes), size, buffer_keys_->lkey};
}

} // namespace towpath::rdma
