#include <rdma/card_spy.hpp>

#include <deque>

namespace towpath::test {
namespace {

struct watched_pair {
  /// The bytes that each completion to come stands for, and those posted after the last.
  std::deque<std::uint64_t> completions;
  std::uint64_t unsignalled = 0;
};

struct {
  std::mutex mutex;
  ibv_context_ops provider{};
  std::map<const ibv_context*, std::string> names;
  std::map<std::pair<const ibv_context*, std::uint32_t>, watched_pair> pairs;
  std::uint64_t in_flight = 0;
  traffic seen;
} spy;

int post_send(ibv_qp* pair, ibv_send_wr* first, ibv_send_wr** refused) {
  std::unique_lock lock{spy.mutex};
  auto& watched = spy.pairs[{pair->context, pair->qp_num}];
  for (const auto* work = first; work != nullptr; work = work->next) {
    if (work->opcode != IBV_WR_RDMA_READ && work->opcode != IBV_WR_RDMA_WRITE)
      continue;
    const auto size = work->sg_list->length;
    ++spy.seen.requests;
    spy.seen.bytes_by_card[spy.names[pair->context]] += size;
    spy.seen.peak_in_flight = std::max(spy.seen.peak_in_flight, spy.in_flight += size);
    watched.unsignalled += size;
    if ((work->send_flags & IBV_SEND_SIGNALED) != 0) {
      ++spy.seen.signalled;
      watched.completions.push_back(std::exchange(watched.unsignalled, 0));
    }
  }
  const auto post = spy.provider.post_send;
  lock.unlock();
  return post(pair, first, refused);
}

int poll_cq(ibv_cq* queue, int most, ibv_wc* into) {
  const std::lock_guard lock{spy.mutex};
  const int count = spy.provider.poll_cq(queue, most, into);
  for (int at = 0; at < count; ++at)
    if (auto& waiting = spy.pairs[{queue->context, into[at].qp_num}].completions;
        !waiting.empty()) {
      spy.in_flight -= waiting.front();
      waiting.pop_front();
    }
  return count;
}

} // namespace

void traffic::watch(const rdma::card_list& cards) {
  const std::lock_guard lock{spy.mutex};
  spy.pairs.clear();
  spy.in_flight = 0;
  for (const auto& card : cards) {
    auto& operations = card->context->ops;
    spy.provider = operations;
    spy.names[card->context.get()] = card->name;
    operations.post_send = post_send;
    operations.poll_cq = poll_cq;
  }
}

void traffic::reset() {
  const std::lock_guard lock{spy.mutex};
  spy.seen = {};
}

traffic traffic::so_far() {
  const std::lock_guard lock{spy.mutex};
  return spy.seen;
}

std::uint64_t traffic::bytes() const {
  std::uint64_t total = 0;
  for (const auto& [name, carried] : bytes_by_card)
    total += carried;
  return total;
}

} // namespace towpath::test
