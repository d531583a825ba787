// What the cards and the network do with a posted request.

#include <stand_ins/verbs/world.hpp>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <random>
#include <thread>

namespace towpath::test::verbs {
namespace {

using namespace std::chrono_literals;
using clock = std::chrono::steady_clock;

constexpr auto time_for_all_retries = 20ms;

bool has_address(const card& target, const ibv_gid& wanted) {
  const bool link_local = wanted.raw[0] == 0xfe && target.is_ethernet();
  return !link_local && std::ranges::any_of(target.gids, [&](const ibv_gid& each) {
    return std::memcmp(each.raw, wanted.raw, sizeof each.raw) == 0;
  });
}

/// Whether the packets of one pair would be taken by the other.
bool reaches(const queue_pair& from, const queue_pair& to) {
  const auto& source = card_of(from.context);
  const auto& target = card_of(to.context);
  const auto& path = from.facts.ah_attr;
  return from.facts.dest_qp_num == to.qp_num && from.facts.pkey_index == to.facts.pkey_index &&
         source.facts.network == target.facts.network && target.link != link_state::down &&
         source.is_ethernet() == target.is_ethernet() &&
         (target.is_ethernet() || path.dlid == target.lid) &&
         (path.is_global != 0 ? has_address(target, path.grh.dgid) : !target.facts.grh_required);
}

queue_pair* peer_of(const queue_pair& pair) {
  const auto& pairs = world::get().pairs;
  const auto found = pairs.find(pair.facts.dest_qp_num);
  auto* peer = found != pairs.end() ? found->second : nullptr;
  return peer != nullptr && (peer->state == IBV_QPS_RTR || peer->state == IBV_QPS_RTS) &&
                 pair.facts.sq_psn == peer->facts.rq_psn && reaches(pair, *peer) &&
                 reaches(*peer, pair)
             ? peer
             : nullptr;
}

/// Null unless a region of the pair's domain has these bytes and allows `access`.
std::byte* find_bytes(const queue_pair& pair, const ibv_sge& piece, unsigned access) {
  const auto& regions = card_of(pair.context).regions;
  const auto found = regions.find(piece.lkey);
  if (found == regions.end())
    return nullptr;
  const auto& region = *found->second;
  const auto start = reinterpret_cast<std::uintptr_t>(region.addr);
  return region.pd == pair.pd && (region.access & access) == access && piece.addr >= start &&
                 piece.addr + piece.length <= start + region.length
             ? region.bytes.get() + (piece.addr - start)
             : nullptr;
}

std::byte* own_bytes(const queue_pair& pair, const ibv_sge& piece, unsigned access) {
  auto* bytes = find_bytes(pair, piece, access);
  if (bytes == nullptr && piece.length != 0)
    broken_rule("a request's own memory is registered with its card until it has completed");
  return bytes;
}

bool is_send(const request& next) {
  return next.work.opcode == IBV_WR_SEND || next.work.opcode == IBV_WR_SEND_WITH_IMM;
}

void deliver(const queue_pair& pair, queue_pair& peer, const request& next) {
  const auto [id, room] = peer.receives.front();
  peer.receives.pop_front();
  if (next.local.length > room.length)
    broken_rule("a send fits the receive that it meets");
  std::copy_n(own_bytes(pair, next.local, 0), next.local.length,
              own_bytes(peer, room, IBV_ACCESS_LOCAL_WRITE));
  ibv_wc report{.wr_id = id, .opcode = IBV_WC_RECV, .byte_len = next.local.length};
  report.imm_data = next.work.imm_data;
  report.qp_num = peer.qp_num;
  report.wc_flags = next.work.opcode == IBV_WR_SEND_WITH_IMM ? IBV_WC_WITH_IMM : 0;
  complete(peer.recv_cq, {report});
}

/// A card reads a counter whole, even while its owner changes it.
void read_bytes(std::byte* from, std::size_t size, std::byte* to) {
  std::uint64_t counter = 0;
  if (size == sizeof counter && reinterpret_cast<std::uintptr_t>(from) % sizeof counter == 0) {
    counter = std::atomic_ref{*reinterpret_cast<std::uint64_t*>(from)};
    from = reinterpret_cast<std::byte*>(&counter);
  }
  std::copy_n(from, size, to);
}

ibv_wc_status execute(queue_pair& pair, queue_pair& peer, const request& next) {
  const bool writes = next.work.opcode == IBV_WR_RDMA_WRITE;
  if (!writes)
    for (const auto& [where, bytes] : std::exchange(peer.posted_writes, {}))
      std::copy_n(bytes.data(), bytes.size(), where);
  if (is_send(next)) {
    deliver(pair, peer, next);
    return IBV_WC_SUCCESS;
  }
  const unsigned access = writes ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ;
  const auto size = next.local.length;
  auto* ours = own_bytes(pair, next.local, writes ? 0 : IBV_ACCESS_LOCAL_WRITE);
  auto* theirs =
      find_bytes(peer, {next.work.wr.rdma.remote_addr, size, next.work.wr.rdma.rkey}, access);
  if (theirs == nullptr || (peer.facts.qp_access_flags & access) == 0) {
    flush(peer);
    return IBV_WC_REM_ACCESS_ERR;
  }
  if (writes)
    peer.posted_writes.emplace_back(theirs, std::vector(ours, ours + size));
  else
    read_bytes(theirs, size, ours);
  auto& own = card_of(pair.context);
  own.counted.bytes += size;
  own.counted.gpu_bytes += own.regions.at(next.local.lkey)->on_gpu ? size : 0;
  return IBV_WC_SUCCESS;
}

void finish(queue_pair& pair, ibv_wc_status outcome) {
  const auto work = pair.sends.front().work;
  pair.sends.pop_front();
  pair.gives_up_at.reset();
  ++pair.unsignalled;
  if (outcome != IBV_WC_SUCCESS || (work.send_flags & IBV_SEND_SIGNALED) != 0)
    complete(pair.send_cq, {{.wr_id = work.wr_id, .status = outcome, .qp_num = pair.qp_num},
                            std::exchange(pair.unsignalled, 0)});
  if (outcome != IBV_WC_SUCCESS)
    flush(pair);
}

/// Counts a request against a cut that is planned for this card, and says if that has happened.
bool is_cut(card& which) {
  if (!which.requests_until_cut || (*which.requests_until_cut)-- != 0)
    return false;
  which.requests_until_cut.reset();
  which.link = link_state::down;
  return true;
}

/// Returns whether the pair's first request has ended.
bool step(queue_pair& pair) {
  auto* peer = pair.gives_up_at ? nullptr : peer_of(pair);
  if (peer == nullptr) {
    pair.gives_up_at = pair.gives_up_at.value_or(clock::now() + time_for_all_retries);
    if (clock::now() < *pair.gives_up_at)
      return false;
    finish(pair, IBV_WC_RETRY_EXC_ERR);
    return true;
  }
  auto& source = card_of(pair.context);
  auto& target = card_of(peer->context);
  if (source.link == link_state::stalled || target.link == link_state::stalled ||
      (is_send(pair.sends.front()) && peer->receives.empty()))
    return false;
  const auto outcome = execute(pair, *peer, pair.sends.front());
  if (is_cut(source) || is_cut(target))
    pair.gives_up_at = clock::now() + time_for_all_retries;
  else
    finish(pair, outcome);
  return true;
}

[[noreturn]] void run_wire() {
  auto& all = world::get();
  std::mt19937 random{1};
  for (;;) {
    std::unique_lock lock{all.mutex};
    std::vector<queue_pair*> busy;
    for (const auto& [number, pair] : all.pairs)
      if (!pair->sends.empty())
        busy.push_back(pair);
    std::ranges::shuffle(busy, random);
    if (busy.empty())
      all.changed.wait(lock);
    else if (std::ranges::none_of(busy, [](queue_pair* each) { return step(*each); }))
      all.changed.wait_for(lock, 1ms);
  }
}

} // namespace

void start_wire() {
  static std::once_flag started;
  std::call_once(started, [] { std::thread{run_wire}.detach(); });
}

} // namespace towpath::test::verbs
