// Completion queues and queue pairs, up to the point where a request is posted.

#include <stand_ins/verbs/world.hpp>

#include <algorithm>

#include <sys/eventfd.h>
#include <unistd.h>

namespace towpath::test::verbs {
namespace {

int poll_queue(ibv_cq* handle, int most, ibv_wc* into) {
  auto& all = world::get();
  auto& entries = static_cast<completion_queue*>(handle)->entries;
  const std::lock_guard lock{all.mutex};
  int count = 0;
  for (; count < most && !entries.empty(); entries.pop_front()) {
    if (const auto pair = all.pairs.find(entries.front().report.qp_num); pair != all.pairs.end())
      pair->second->places_taken -= entries.front().frees;
    into[count++] = entries.front().report;
  }
  return count;
}

int arm_queue(ibv_cq* handle, int) {
  const std::lock_guard lock{world::get().mutex};
  static_cast<completion_queue*>(handle)->armed = true;
  return 0;
}

int post_sends(ibv_qp* handle, ibv_send_wr* work, ibv_send_wr**) {
  auto& pair = static_cast<queue_pair&>(*handle);
  const std::lock_guard lock{world::get().mutex};
  if (pair.state != IBV_QPS_RTS && pair.state != IBV_QPS_ERR)
    broken_rule("a queue pair sends only once it is connected");
  for (; work != nullptr; work = work->next) {
    if (++pair.places_taken > pair.sizes.max_send_wr)
      broken_rule("a request keeps its place in the send queue until a later completion is polled");
    pair.sends.push_back({*work, work->num_sge == 0 ? ibv_sge{} : *work->sg_list});
  }
  if (pair.state == IBV_QPS_ERR)
    flush(pair);
  world::get().changed.notify_all();
  return 0;
}

int post_receives(ibv_qp* handle, ibv_recv_wr* work, ibv_recv_wr**) {
  auto& pair = static_cast<queue_pair&>(*handle);
  const std::lock_guard lock{world::get().mutex};
  for (; work != nullptr; work = work->next)
    pair.receives.emplace_back(work->wr_id, *work->sg_list);
  if (pair.state == IBV_QPS_RESET || pair.receives.size() > pair.sizes.max_recv_wr)
    broken_rule("receives fit their queue, which is not in reset");
  if (pair.state == IBV_QPS_ERR)
    flush(pair);
  world::get().changed.notify_all();
  return 0;
}

/// The kernel's checks of a path.
bool is_valid(const card& own, const ibv_ah_attr& path) {
  if (path.is_global == 0)
    return !own.is_ethernet() && !own.facts.grh_required;
  const auto is_ipv4 = [](const ibv_gid& gid) { return gid.raw[10] == 0xff && gid.raw[0] == 0; };
  return path.grh.sgid_index < own.gids.size() &&
         is_ipv4(own.gids[path.grh.sgid_index]) == is_ipv4(path.grh.dgid);
}

} // namespace

void set_operations(ibv_context_ops& operations) {
  operations.poll_cq = poll_queue;
  operations.req_notify_cq = arm_queue;
  operations.post_send = post_sends;
  operations.post_recv = post_receives;
}

void complete(ibv_cq* into, const completion& done) {
  auto& queue = static_cast<completion_queue&>(*into);
  if (std::ssize(queue.entries) == queue.cqe)
    broken_rule("a completion queue has room for all that can complete");
  queue.entries.push_back(done);
  if (!std::exchange(queue.armed, false))
    return;
  static_cast<event_channel*>(queue.channel)->events.push_back(&queue);
  ::eventfd_write(queue.channel->fd, 1);
}

void flush(queue_pair& pair) {
  pair.state = IBV_QPS_ERR;
  pair.posted_writes.clear();
  for (const auto& each : std::exchange(pair.sends, {}))
    complete(pair.send_cq,
             {{.wr_id = each.work.wr_id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = pair.qp_num},
              std::exchange(pair.unsignalled, 0) + 1});
  for (const auto& [id, buffer] : std::exchange(pair.receives, {}))
    complete(pair.recv_cq, {{.wr_id = id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = pair.qp_num}});
}

extern "C" {

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  return new event_channel{{context, ::eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)}};
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  ::close(channel->fd);
  delete static_cast<event_channel*>(channel);
  return 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int size, void*, ibv_comp_channel* channel, int) {
  return new completion_queue{{.context = context, .channel = channel, .cqe = size}};
}

int ibv_destroy_cq(ibv_cq* handle) {
  auto* queue = static_cast<completion_queue*>(handle);
  auto& all = world::get();
  const std::lock_guard lock{all.mutex};
  if (queue->unacknowledged != 0 ||
      std::ranges::any_of(all.pairs, [&](auto each) { return each.second->send_cq == handle; }))
    broken_rule("a completion queue outlives its queue pairs, and its events are acknowledged");
  delete queue;
  return 0;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** signalled, void**) {
  if (eventfd_t one = 0; ::eventfd_read(channel->fd, &one) != 0)
    return -1;
  auto& events = static_cast<event_channel*>(channel)->events;
  const std::lock_guard lock{world::get().mutex};
  ++events.front()->unacknowledged;
  *signalled = events.front();
  events.pop_front();
  return 0;
}

void ibv_ack_cq_events(ibv_cq* handle, unsigned count) {
  const std::lock_guard lock{world::get().mutex};
  static_cast<completion_queue*>(handle)->unacknowledged -= count;
}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* wanted) {
  auto& own = card_of(domain->context);
  if (wanted->qp_type != IBV_QPT_RC || !own.facts.has_reliable_connections) {
    errno = EOPNOTSUPP;
    return nullptr;
  }
  auto& all = world::get();
  const std::lock_guard lock{all.mutex};
  start_wire();
  ++own.counted.live_queue_pairs;
  const auto number = ++all.last_pair;
  return all.pairs[number] = new queue_pair{{.context = domain->context,
                                             .pd = domain,
                                             .send_cq = wanted->send_cq,
                                             .recv_cq = wanted->recv_cq,
                                             .qp_num = number,
                                             .state = IBV_QPS_RESET},
                                            wanted->cap};
}

int ibv_modify_qp(ibv_qp* handle, ibv_qp_attr* wanted, int) {
  auto& pair = static_cast<queue_pair&>(*handle);
  auto& own = card_of(pair.context);
  const std::lock_guard lock{world::get().mutex};
  if (wanted->qp_state == IBV_QPS_ERR) {
    flush(pair);
    return 0;
  }
  if (wanted->qp_state != pair.state + 1 ||
      (wanted->qp_state == IBV_QPS_RTR && !is_valid(own, wanted->ah_attr)))
    return EINVAL;
  pair.state = wanted->qp_state;
  if (pair.state == IBV_QPS_INIT) {
    pair.facts = *wanted;
  } else if (pair.state == IBV_QPS_RTR) {
    own.counted.path = pair.facts.ah_attr = wanted->ah_attr;
    own.counted.pkey_index = pair.facts.pkey_index;
    pair.facts.dest_qp_num = wanted->dest_qp_num;
    pair.facts.rq_psn = wanted->rq_psn;
  } else {
    pair.facts.sq_psn = wanted->sq_psn;
  }
  return 0;
}

int ibv_destroy_qp(ibv_qp* handle) {
  auto& all = world::get();
  const std::lock_guard lock{all.mutex};
  --card_of(handle->context).counted.live_queue_pairs;
  all.pairs.erase(handle->qp_num);
  delete static_cast<queue_pair*>(handle);
  all.changed.notify_all();
  return 0;
}

} // extern "C"

} // namespace towpath::test::verbs
