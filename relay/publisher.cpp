#include <towpath/relay/publisher.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/range_copy.hpp>
#include <towpath/core/guarded.hpp>

#include <algorithm>

namespace towpath::detail::relay {
namespace {

// Large enough for several threads, and small enough that other puts' jobs get their turn.
constexpr std::uint64_t stage_job_bytes = 16 * mib;
// A receiver that follows the copy hears of each such step.
constexpr std::uint64_t followed_stage_step = mib;

/// Part of a tensor, on its way into the pool.
struct staged_part {
  tensor_view into;
  tensor_view from;
  byte_range range;
  /// Of the tensor's first byte, among those of the put.
  std::uint64_t offset;
};

/// Reports how many of the put's bytes are in the pool, if there is an `on_progress`.
status stage_on_cpu(const std::vector<staged_part>& parts, const copy_plan& plan,
                    const std::function<void(std::uint64_t)>& on_progress) {
  const auto step = on_progress ? followed_stage_step : stage_job_bytes;
  std::uint64_t unreported = 0;
  for (const auto& each : parts)
    for (std::size_t index = 0; index < each.range.pieces(step); ++index) {
      const auto piece = each.range.piece(index, step);
      copy_range(each.into, each.from, piece, plan);
      unreported += piece.size();
      if (on_progress && unreported >= step) {
        on_progress(each.offset + piece.end);
        unreported = 0;
      }
    }
  return {};
}

status stage_with_gpu(gpu::bus_copier& copier, const std::vector<staged_part>& parts,
                      const copy_plan& plan, const gpu::stop_check& stopped) {
  for (const auto& each : parts) {
    const auto on_cpu = [&](byte_range piece) {
      copy_range(each.into, each.from, piece, {plan.kernel, 1});
      return status{};
    };
    TOWPATH_CHECK(gpu::holds(each.from)
                      ? copier.add(each.into, each.from, each.range, each.offset)
                      : for_each_piece(each.range, plan.threads, stopped, on_cpu));
  }
  return {};
}

} // namespace

error put_is_gone() {
  return fail(errc::stale_handle,
              "the sender no longer has this put: it was received, aborted or timed out");
}

error put_is_taken() {
  return fail(errc::stale_handle, "another get has taken this put");
}

error too_large(std::string_view what, std::uint64_t size, std::uint64_t capacity) {
  return fail(errc::out_of_memory,
              "{} of {} does not fit the relay's pool of {}; raise credits or slot_size_mb", what,
              format_size(size), format_size(capacity));
}

void publisher::start(put_order order) {
  slot_sender_->note_order_read();
  add(std::move(order));
}

void publisher::add(put_order&& order) {
  const auto id = order.facts.id;
  const auto stop = [this, id](error reason) {
    auto& work = puts_.at(id);
    if (reason.code == errc::timeout)
      reason.message += ": " + what_it_awaits(work);
    work.stopped = true;
    close(work, reason);
    advance(work);
  };
  if (order.offer && !operations_.has_room_for(1))
    slots_.withdraw(id);
  if (!operations_.add(order.facts, host_.time(), stop))
    return;
  auto& work = puts_[id];
  work.offsets = packed_offsets(order.tensors);
  work.order = std::move(order);
  work.in_pool = !work.order.stage && find_allocations(work);
  work.has_room = work.in_pool;
  if (work.in_pool)
    work.order.absent.clear();
  work.written = work.order.absent.empty() && work.order.gpu.is_ready();
  if (work.size() > pool_.capacity() && !work.in_pool &&
      (work.order.stage ||
       (!work.order.gpu && !std::ranges::all_of(work.order.tensors, has_long_runs))))
    close(work, too_large("a tensor that must be staged", work.size(), pool_.capacity()));
  // One that was held has been admitted already, and now takes the credit that was free then.
  if (work.in_slot()) {
    work.was_offered = work.has_room = true;
    unwatched_.emplace_back(id, *work.order.facts.began);
  }
  if (work.closing || work.in_pool)
    return advance(work);
  if (work.order.ranks.empty())
    ask_for_credit(work);
  else
    enter_window(work);
}

std::string publisher::what_it_awaits(const put& work) const {
  const auto capacity = format_size(pool_.capacity());
  if (!work.has_room && !work.window && !work.order.ranks.empty())
    return fmt::format("others hold {} of the pool's {}, as earlier puts for the same ranks",
                       format_size(windows_.at(work.order.ranks).used()), capacity);
  if (!work.has_room || queued_.contains(work.order.facts.id))
    return fmt::format("others hold {} of the pool's {}", format_size(pool_.used()), capacity);
  if (!work.order.absent.empty())
    return "its pages have not come in from their file or from swap";
  if (!work.written)
    return "the work on its stream has not ended";
  const bool is_claimed = slots_.state(work.order.facts.id).phase == slot_phase::claimed;
  return work.readers.empty() && !is_claimed ? "a receiver never came for it"
                                             : "a receiver is still reading it";
}

void publisher::start(const allocate_order& order) {
  slot_sender_->note_order_read();
  const auto id = order.facts.id;
  const auto stop = [this, id](const error& reason) {
    pool_.cancel(id);
    queued_.erase(id);
    operations_.end(id, about("waiting for room in the pool", reason));
  };
  if (!operations_.add(order.facts, host_.time(), stop))
    return;
  auto view = tensor_view::contiguous(nullptr, order.tensor.type, order.tensor.shape);
  if (view.bytes() > pool_.capacity())
    return operations_.end(id, too_large("a tensor", view.bytes(), pool_.capacity()));
  queued_.insert(id);
  pool_.acquire(id, view.bytes(), [this, id, view](const pool_share& share) mutable {
    queued_.erase(id);
    view.data = pool_.memory()->bytes().data() + share->offset;
    allocations_.emplace(share->offset, share);
    allocation_offsets_.emplace(id, share->offset);
    operations_.end(id, {}, {{view}, host_.make_lease(id, pool_.memory())});
  });
}

void publisher::release(operation_id id) {
  if (const auto offset = allocation_offsets_.extract(id))
    allocations_.erase(offset.mapped());
  if (const auto found = puts_.find(id); found != puts_.end()) {
    --found->second.open_memory_leases;
    advance(found->second);
  }
}

/// Returns whether all of the put's tensors lie whole in the pool, where any transport can read
/// them.
bool publisher::find_allocations(put& work) const {
  bool all = true;
  for (const auto& tensor : work.order.tensors) {
    if (tensor.elements() == 0)
      continue;
    const auto offset = pool_.memory()->offset_of(tensor);
    const auto after = offset ? allocations_.upper_bound(*offset) : allocations_.begin();
    if (after != allocations_.begin())
      work.allocations.push_back(std::prev(after)->second);
    all = all && after != allocations_.begin() && tensor.is_contiguous();
  }
  return all;
}

void publisher::on_frame(link_id link, const frame& received) {
  take_held_puts();
  const auto refuse = [&](const error& reason) {
    if (received.kind == frame_kind::request)
      send_reply(link, received.call, {reason});
  };
  const auto wanted = decode_request(received.payload);
  if (!wanted)
    return refuse(wanted.error());
  if (wanted->wanted == verb::alive) {
    probes_[link] = never;
    return;
  }
  if (wanted->wanted == verb::join)
    return join(link, received.call, *wanted);
  const auto found = puts_.find(wanted->put);
  if (found == puts_.end() || found->second.order.secret != wanted->secret)
    return refuse(put_is_gone());
  auto& work = found->second;
  if (collect(work)) {
    refuse(put_is_gone());
    return advance(work);
  }
  const auto asking = work.readers.find({wanted->receiver, wanted->get});
  if (wanted->wanted == verb::open) {
    if (const auto opened = open(work, link, received.call, *wanted); !opened)
      return refuse(opened.error());
  } else if (asking == work.readers.end()) {
    return refuse(put_is_gone());
  } else if (asking->second.evicted &&
             (wanted->wanted == verb::more || wanted->wanted == verb::confirm)) {
    return refuse(fail(bytes_moved, "the put has moved while its receiver was silent"));
  } else if (wanted->wanted == verb::more) {
    asking->second.call = received.call;
    asking->second.have = wanted->have;
  } else {
    const auto rank = asking->second.rank;
    work.readers.erase(asking);
    if (wanted->wanted == verb::confirm)
      send_reply(link, received.call, {});
    settle_receiver(work, rank, wanted->wanted == verb::abandon ? receiver_gave_up() : status{});
  }
  advance(work);
}

status publisher::open(put& work, link_id link, std::uint64_t call, const request& wanted) {
  if (work.closing)
    return put_is_gone();
  const auto arrival =
      receivers_.try_emplace(link, receiver{wanted.rank, ++arrivals_}).first->second.arrival;
  const reader_key key{wanted.receiver, wanted.get};
  work.readers.erase(key);
  const auto& ranks = work.order.ranks;
  if (!ranks.empty() && std::ranges::count(ranks, wanted.rank) == 0)
    return fail(errc::invalid_argument, "the put is not for rank {}", wanted.rank);
  TOWPATH_CHECK(leave_slot_for(work, receivers_.at(link)));
  // A rank's replacement takes over from the process before it, which may only be frozen.
  std::erase_if(work.readers, [&](const auto& each) {
    const auto& [name, earlier] = each;
    const bool is_replaced = !ranks.empty() && earlier.rank == wanted.rank &&
                             name.first != wanted.receiver && !earlier.borrows() &&
                             receivers_.at(earlier.link).arrival < arrival;
    if (is_replaced && earlier.call)
      send_reply(earlier.link, *earlier.call, {put_is_taken()});
    return is_replaced;
  });
  const auto same_rank = [&wanted](const auto& each) { return each.second.rank == wanted.rank; };
  if (work.readers.size() + work.settled >= work.order.receivers ||
      (!ranks.empty() &&
       (work.settled_ranks.contains(wanted.rank) || std::ranges::any_of(work.readers, same_rank))))
    return put_is_taken();
  // A GPU's tensor that the pool cannot hold is offered in place again, which may work this time.
  const bool fits = work.size() <= pool_.capacity();
  const bool wants_staging = wanted.mode == read_mode::borrow ||
                             (wanted.mode == read_mode::staged_copy && (fits || !work.order.gpu)) ||
                             (wanted.mode == read_mode::faster_copy && fits && work.credit);
  work.readers[key] = {.link = link,
                       .rank = wanted.rank,
                       .mode = wanted.mode,
                       .takes_bytes = wanted.takes_bytes != 0,
                       .staged = !work.in_pool && (work.order.stage || wants_staging),
                       .call = call};
  return {};
}

void publisher::on_closed(link_id link, const error& reason) {
  take_held_puts();
  probes_.erase(link);
  const auto closed = receivers_.extract(link);
  if (closed.empty())
    return;
  std::erase_if(joined_, [link](const auto& each) { return each.second == link; });
  on_joined_changed();
  const auto rank = closed.mapped().rank;
  const bool has_replacement = std::ranges::any_of(
      receivers_, [rank](const auto& each) { return each.second.rank == rank; });
  const auto lost = fail(errc::peer_lost, "the receiver has closed or died before it had the data");
  for (auto next = puts_.begin(); next != puts_.end();) {
    auto& work = next++->second;
    auto failures =
        std::erase_if(work.readers, [link](const auto& each) { return each.second.link == link; });
    if (const auto seen = slots_.state(work.order.facts.id);
        !collect(work) && work.in_slot() && seen.phase == slot_phase::claimed && !claimant(seen) &&
        leave_slot(work, seen))
      ++failures;
    if (std::ranges::count(work.order.ranks, rank) != 0)
      failures = has_replacement || work.settled_ranks.contains(rank) ? 0 : 1;
    // After any other failure of the link, the receiver comes back on a new one.
    for (; failures > 0 && reason.code == errc::peer_lost; --failures)
      settle_receiver(work, rank, lost);
    advance(work);
  }
}

std::uint64_t publisher::quarantined_bytes() const {
  std::uint64_t total = 0;
  for (const auto& [id, work] : puts_)
    total += work.ended ? work.size() : 0;
  return total;
}

/// Does all that the put's state allows, and may destroy it.
void publisher::advance(put& work) {
  const auto id = work.order.facts.id;
  if (work.has_room && !work.closing && !work.written) {
    await_caller(work);
  } else if (work.has_room && !work.closing) {
    if (work.order.stage)
      stage(work);
    std::vector<std::pair<std::uint32_t, status>> refused;
    for (auto next = work.readers.begin(); next != work.readers.end();) {
      auto answered = answer(work, next->second);
      // A tensor that cannot be staged never will be, so the put need not wait for its deadline.
      if (!answered && answered.error().code == errc::out_of_memory)
        refused.emplace_back(next->second.rank, answered);
      next = answered ? std::next(next) : work.readers.erase(next);
    }
    for (const auto& [rank, reason] : refused)
      settle_receiver(work, rank, reason);
    offer_in_slot(work);
    if (!work.order.stage) {
      work.order.facts.completion->admit();
    } else if (work.is_staged()) {
      work.order.keep_alive = nullptr;
      work.order.facts.completion->end({});
    }
    if (work.reads_the_pool())
      stage(work);
  }
  if (!work.closing || work.staging || work.slow_exposures != 0 ||
      (work.open_memory_leases != 0 && !work.stopped))
    return;
  work.order.keep_alive = nullptr;
  if (!std::exchange(work.ended, true))
    operations_.end(id, work.verdict);
  // A borrowed view keeps its bytes from being reused.
  if (work.readers.empty())
    puts_.erase(id);
}

tensor_view publisher::staged_view(const put& work, std::size_t index) const {
  const auto& source = work.order.tensors[index];
  return tensor_view::contiguous(pool_.memory()->bytes().data() + work.credit->offset +
                                     work.offsets[index],
                                 source.type, source.shape);
}

void publisher::stage(put& work) {
  if (work.staging || work.is_staged() || !work.credit)
    return;

  const bool followed = !work.readers.empty();
  // A GPU's copy is one job that reports as it goes, since the bus would idle between jobs.
  const auto step = work.order.gpu ? work.size() : stage_job_bytes;
  const auto end = std::min(work.size(), work.staged_bytes + step);
  std::vector<staged_part> parts;
  for (std::size_t index = 0; index < work.order.tensors.size(); ++index) {
    const auto& source = work.order.tensors[index];
    const auto start = work.offsets[index];
    const auto clamp = [&](std::uint64_t at) {
      return std::clamp<std::uint64_t>(at, start, start + source.bytes()) - start;
    };
    if (const byte_range part{clamp(work.staged_bytes), clamp(end)}; part.size() != 0)
      parts.push_back({staged_view(work, index), source, part, start});
  }
  // A receiver that follows closely needs a core of its own.
  const auto plan = plan_copy(work.order.kernels, work.size(), {.threads = followed ? 1U : 0U});
  const auto then = [end](put& staged) {
    staged.staged_bytes = end;
    staged.stage_job = 0;
  };
  const auto on_progress = [this, report = host_.make_reporter(), id = work.order.facts.id,
                            job = work.stage_job = ++last_job_](std::uint64_t bytes) {
    report([this, id, job, bytes] { on_staged(id, job, bytes); });
  };
  if (!work.order.gpu)
    return run_for(
        work,
        [parts = std::move(parts), plan, memory = pool_.memory(),
         report = followed ? std::function{on_progress} : nullptr](const gpu::stop_check&) {
          return stage_on_cpu(parts, plan, report);
        },
        then);
  run_for(
      work,
      [parts = std::move(parts), plan, kernels = work.order.kernels, way = work.order.gpu.way,
       memory = pool_.memory(), offset = work.credit->offset,
       on_progress](const gpu::stop_check& stopped) {
        // This only starts the pinning. Until it is done, the copy goes through buffers.
        memory->pin(*way, offset);
        gpu::bus_copier copier{*way, kernels, stopped, on_progress};
        return copier.finish(guarded([&] { return stage_with_gpu(copier, parts, plan, stopped); }));
      },
      then);
}

void publisher::on_staged(operation_id id, std::uint64_t job, std::uint64_t bytes) {
  const auto found = puts_.find(id);
  // Only the job's end says that all is staged, since it may still fail.
  if (found == puts_.end() || found->second.stage_job != job || bytes == found->second.size())
    return;
  found->second.staged_bytes = std::max(found->second.staged_bytes, bytes);
  advance(found->second);
}

void publisher::await_caller(put& work) {
  if (!work.order.stage)
    work.order.facts.completion->admit();
  if (work.staging)
    return;
  if (!work.order.absent.empty())
    return page_in(work);
  run_for(
      work,
      [caller = work.order.gpu](const gpu::stop_check& stopped) {
        return caller.wait_until_ready(stopped);
      },
      [](put& ready) { ready.written = true; });
}

void publisher::page_in(put& work) {
  // This gate is never begun, so the put can end at any time.
  work.staging = std::make_shared<stop_gate>();
  host_.page_in(work.order.absent, [this, id = work.order.facts.id] {
    const auto found = puts_.find(id);
    if (found == puts_.end() || !std::exchange(found->second.staging, nullptr))
      return;
    auto& paged = found->second;
    paged.order.absent.clear();
    paged.written = paged.order.gpu.is_ready();
    advance(paged);
  });
}

void publisher::run_for(put& work, std::function<status(const gpu::stop_check&)> job,
                        std::function<void(put&)> then) {
  work.staging = std::make_shared<stop_gate>();
  const auto outcome = std::make_shared<status>();
  host_.run(
      [gate = work.staging, job = std::move(job), outcome] {
        if (gate->begin())
          *outcome = guarded([&] { return job([&gate] { return gate->stopped(); }); });
      },
      [this, id = work.order.facts.id, then = std::move(then), outcome] {
        const auto found = puts_.find(id);
        if (found == puts_.end() || !found->second.staging)
          return;
        found->second.staging = nullptr;
        if (*outcome)
          then(found->second);
        else
          close(found->second, *outcome);
        advance(found->second);
      });
}

void publisher::settle_receiver(put& work, std::uint32_t rank, const status& outcome) {
  if (work.closing)
    return;
  work.settled_ranks.insert(rank);
  if (work.verdict)
    work.verdict = outcome;
  if (++work.settled == work.order.receivers)
    close(work, work.verdict);
}

/// From here on no receiver can succeed, except with a view that it has already.
void publisher::close(put& work, const status& outcome) {
  if (std::exchange(work.closing, true))
    return;
  work.verdict = outcome;
  if (work.in_slot())
    if (const auto last = slots_.withdraw(work.order.facts.id); last.is_finished())
      work.verdict = outcome_of(last);
  work.order.offer.reset();
  pool_.cancel(work.order.facts.id);
  queued_.erase(work.order.facts.id);
  if (const auto window = windows_.find(work.order.ranks); window != windows_.end())
    window->second.cancel(work.order.facts.id);
  if (work.staging && work.staging->stop())
    work.staging = nullptr;
  std::erase_if(work.readers, [this](const auto& each) {
    if (each.second.call)
      send_reply(each.second.link, *each.second.call, {put_is_gone()});
    return !each.second.borrows();
  });
}

void publisher::send_reply(link_id link, std::uint64_t call, const reply& content) {
  host_.post_frame(link, {frame_kind::reply, call, encode(content)});
}

} // namespace towpath::detail::relay
