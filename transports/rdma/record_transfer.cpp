#include <towpath/transports/rdma/record_transfer.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/paged_copy.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/transports/rdma/guard_check.hpp>
#include <towpath/transports/record_batches.hpp>

#include <algorithm>

namespace towpath::rdma {
namespace {

class record_transfer {
public:
  record_transfer(connection& link, buffer_ring& ring, gpu::lane* lane, const remote_arena& peer,
                  const transfer_request& request, const gpu::stop_check& stopped)
      : ring_(ring), lane_(lane), peer_(peer), request_(request), stopped_(stopped),
        batches_(request, ring.batch_bytes()), guards_(link, ring.guards(), peer, request.remote),
        moves_(link), current_(request.pages.size()) {}

  result<transfer_report> run() {
    TOWPATH_CHECK(request_.direction == transfer_direction::write ? write() : read());
    while (verified_ < batches_.size()) {
      start_check(batches_.size());
      TOWPATH_CHECK(finish_check());
    }
    announce(batches_.size());
    return transfer_report{batches_.take_checksums(), current_};
  }

private:
  status write() {
    start_check(0);
    TOWPATH_CHECK(finish_check());
    if (current_ != request_.pages.size())
      return write_lease_ended();
    for (std::size_t index = 0; index < batches_.size();) {
      if (auto* buffer = ring_.claim(batches_.bytes_of(index))) {
        TOWPATH_CHECK(batches_.copy(index, buffer, lane_, 0, stopped_));
        post(index++, buffer);
      } else {
        TOWPATH_CHECK(moves_.pop(stopped_));
        ring_.release_oldest();
      }
    }
    while (!moves_.empty())
      TOWPATH_CHECK(moves_.pop(stopped_));
    return {};
  }

  status read() {
    const auto ends = batches_.stage_ends();
    std::deque<std::byte*> buffers;
    for (std::size_t index = 0, posted = 0; index < batches_.size(); ++index) {
      if (stopped_ && stopped_())
        return transfer_stopped();
      while (auto* buffer =
                 posted < batches_.size() ? ring_.claim(batches_.bytes_of(posted)) : nullptr)
        post(posted++, buffers.emplace_back(buffer));
      TOWPATH_CHECK(moves_.pop(stopped_));
      // The guards are read while the batch is unpacked, if it completes a stage that they have not
      // vouched for.
      if (const auto end = std::ranges::upper_bound(ends, verified_);
          end != ends.end() && *end <= index + 1)
        start_check(index + 1 + moves_.count_arrived());
      TOWPATH_CHECK(batches_.copy(index, buffers.front(), lane_, 0, stopped_));
      buffers.pop_front();
      ring_.release_oldest();
      // Their read queues behind all others, so a wait for it would let the cards run dry.
      if (guards_.is_running() && (posted == batches_.size() || guards_.is_ready()))
        TOWPATH_CHECK(finish_check());
      announce(index + 1);
    }
    return {};
  }

  void post(std::size_t index, std::byte* buffer) {
    const bool writing = request_.direction == transfer_direction::write;
    move_order order{request_.direction, &ring_.bytes(), &peer_.bytes,
                     writing ? &peer_.guards : nullptr};
    std::vector<remote_range> ranges;
    batches_.add_ranges(index, ranges);
    for (const auto& range : ranges)
      order.add(std::exchange(buffer, buffer + range.size), range.offset, range.size);
    moves_.push(std::move(order));
  }

  /// Does nothing while an earlier check runs.
  void start_check(std::size_t arrived) {
    if (guards_.is_running())
      return;
    checking_ = arrived;
    guards_.start();
  }

  status finish_check() {
    TOWPATH_TRY(current, guards_.finish(stopped_));
    current_ = std::min(current_, current);
    verified_ = checking_;
    return {};
  }

  /// Reports the stages that have been both copied and checked.
  void announce(std::size_t copied) {
    const auto ends = batches_.stage_ends();
    for (;
         announced_ < request_.stage_ends.size() && ends[announced_] <= std::min(copied, verified_);
         ++announced_)
      if (request_.on_stage && current_ == request_.pages.size())
        request_.on_stage(announced_);
  }

  buffer_ring& ring_;
  gpu::lane* lane_;
  const remote_arena& peer_;
  const transfer_request& request_;
  const gpu::stop_check& stopped_;
  record_batches batches_;
  guard_check guards_;
  move_window moves_;
  /// The numbers of batches that the running check will vouch for, and that the last one has.
  std::size_t checking_ = 0;
  std::size_t verified_ = 0;
  std::size_t current_;
  std::size_t announced_ = 0;
};

} // namespace

result<transfer_report> transfer_records(connection& link, ring_pool& rings,
                                         const remote_arena& peer, const transfer_request& request,
                                         const gpu::stop_check& stopped) {
  TOWPATH_CHECK(peer.shape.check(request));
  const auto& way = request.gpu.way;
  std::shared_ptr<gpu::lane> lane;
  if (way) {
    TOWPATH_TRY(mine, way->take_lane());
    lane = mine;
  }
  // Where the CPU takes the checksums, it must be able to read the ring.
  TOWPATH_TRY(ring, rings.take({way, way && gpu::hashes_on_gpu(*request.layout)},
                               2 * record_batches::largest_tile(*request.layout)));
  return record_transfer{link, *ring, lane.get(), peer, request, stopped}.run();
}

} // namespace towpath::rdma
