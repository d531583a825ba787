#include <towpath/relay/publisher.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/range_copy.hpp>
#include <towpath/core/guarded.hpp>

#include <algorithm>

namespace towpath::detail::relay {
namespace {

// Small while a receiver follows the copy, and otherwise large enough for several threads.
constexpr std::uint64_t followed_stage_step = 2 * mib;
constexpr std::uint64_t lone_stage_step = 16 * mib;

error gone() {
  return fail(errc::stale_handle,
              "the sender no longer has this put: it was received, aborted or timed out");
}

error taken() {
  return fail(errc::stale_handle, "another get has taken this put");
}

error too_large(std::string_view what, std::uint64_t size, std::uint64_t capacity) {
  return fail(errc::out_of_memory,
              "{} of {} does not fit the relay's pool of {}; raise credits or slot_size_mb", what,
              format_size(size), format_size(capacity));
}

/// Copies part of a GPU's tensor into the pool, which the GPU writes to itself if it can.
status stage_from_gpu(gpu::port& way, const arena& pool, const tensor_view& into,
                      const tensor_view& from, byte_range part, const copy_kernels& kernels,
                      const gpu::stop_check& stopped) {
  const auto start = *pool.offset_of(into);
  const bool in_one_segment =
      (start + part.begin) / arena::segment_bytes == (start + part.end - 1) / arena::segment_bytes;
  return in_one_segment && pool.pin(way, start + part.begin)
             ? gpu::copy_directly(way, into, from, part)
             : gpu::copy_range(way, into, from, part, kernels, stopped);
}

} // namespace

void publisher::start(put_order order) {
  const auto id = order.facts.id;
  const auto stop = [this, id](error reason) {
    auto& work = puts_.at(id);
    if (reason.code == errc::timeout)
      reason.message += ": " + what_it_awaits(work);
    close(work, reason);
    advance(work);
  };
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
  if (work.closing || work.has_room)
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
  return work.readers.empty() ? "a receiver never came for it" : "a receiver is still reading it";
}

void publisher::start(const allocate_order& order) {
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

void publisher::release(operation_id allocation) {
  if (const auto offset = allocation_offsets_.extract(allocation))
    allocations_.erase(offset.mapped());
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
  const auto found = puts_.find(wanted->put);
  if (found == puts_.end() || found->second.order.secret != wanted->secret)
    return refuse(gone());
  auto& work = found->second;
  const auto asking = work.readers.find({wanted->receiver, wanted->get});
  if (wanted->wanted == verb::open) {
    if (const auto opened = open(work, link, received.call, *wanted); !opened)
      return refuse(opened.error());
  } else if (asking == work.readers.end()) {
    return refuse(gone());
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
    settle_receiver(work, rank,
                    wanted->wanted == verb::abandon
                        ? fail(errc::cancelled, "the receiver gave up before it had the data")
                        : status{});
  }
  advance(work);
}

status publisher::open(put& work, link_id link, std::uint64_t call, const request& wanted) {
  if (work.closing)
    return gone();
  const auto arrival =
      receivers_.try_emplace(link, receiver{wanted.rank, ++arrivals_}).first->second.arrival;
  const reader_key key{wanted.receiver, wanted.get};
  work.readers.erase(key);
  const auto& ranks = work.order.ranks;
  if (!ranks.empty() && std::ranges::count(ranks, wanted.rank) == 0)
    return fail(errc::invalid_argument, "the put is not for rank {}", wanted.rank);
  // A rank's replacement takes over from the process before it, which may only be frozen.
  std::erase_if(work.readers, [&](const auto& each) {
    const auto& [name, earlier] = each;
    const bool is_replaced = !ranks.empty() && earlier.rank == wanted.rank &&
                             name.first != wanted.receiver && !earlier.borrows() &&
                             receivers_.at(earlier.link).arrival < arrival;
    if (is_replaced && earlier.call)
      send_reply(earlier.link, *earlier.call, {taken()});
    return is_replaced;
  });
  const auto same_rank = [&wanted](const auto& each) { return each.second.rank == wanted.rank; };
  if (work.readers.size() + work.settled >= work.order.receivers ||
      (!ranks.empty() &&
       (work.settled_ranks.contains(wanted.rank) || std::ranges::any_of(work.readers, same_rank))))
    return taken();
  work.readers[key] = {.link = link,
                       .rank = wanted.rank,
                       .mode = wanted.mode,
                       .takes_bytes = wanted.takes_bytes != 0,
                       .staged =
                           !work.in_pool && (work.order.stage || wanted.mode != read_mode::copy),
                       .call = call};
  return {};
}

void publisher::on_closed(link_id link, const error& reason) {
  probes_.erase(link);
  const auto closed = receivers_.extract(link);
  if (closed.empty())
    return;
  const auto rank = closed.mapped().rank;
  const bool has_replacement = std::ranges::any_of(
      receivers_, [rank](const auto& each) { return each.second.rank == rank; });
  const auto lost = fail(errc::peer_lost, "the receiver has closed or died before it had the data");
  for (auto next = puts_.begin(); next != puts_.end();) {
    auto& work = next++->second;
    auto failures =
        std::erase_if(work.readers, [link](const auto& each) { return each.second.link == link; });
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
    if (!work.order.stage)
      work.order.facts.completion->admit();
    else if (work.is_staged())
      work.order.facts.completion->end({});
    if (work.reads_the_pool())
      stage(work);
  }
  if (!work.closing || work.staging)
    return;
  if (!std::exchange(work.ended, true))
    operations_.end(id, work.verdict);
  // A borrowed view keeps its bytes from being reused.
  if (work.readers.empty())
    puts_.erase(id);
}

status publisher::answer(put& work, reader& asking) {
  if (!asking.call || (asking.granted && work.staged_bytes <= asking.have))
    return {};
  auto content = asking.granted ? reply{} : grant(work, asking);
  if (content && !asking.granted)
    return {};
  if (content)
    content->ready = asking.staged ? work.staged_bytes : work.size();
  send_reply(asking.link, *std::exchange(asking.call, std::nullopt),
             content ? *content : reply{content.error()});
  TOWPATH_CHECK(content);
  return {};
}

/// Leaves `asking` ungranted if it has to wait for the staging.
result<reply> publisher::grant(put& work, reader& asking) {
  const auto& tensors = work.order.tensors;
  // This thread reads only what is in the CPU's memory.
  const bool inlined = work.size() <= inline_bytes && asking.mode != read_mode::borrow &&
                       asking.takes_bytes && (!work.order.gpu || asking.staged);
  asking.staged = asking.staged && (!inlined || work.order.stage || work.order.gpu);
  if (asking.staged && work.size() > pool_.capacity())
    return too_large("a tensor that must be staged", work.size(), pool_.capacity());
  if (asking.staged && !work.credit) {
    ask_for_credit(work);
    return reply{};
  }
  if (asking.staged && !work.is_staged() && (inlined || asking.mode == read_mode::borrow))
    return reply{};
  reply content{.has_bytes = inlined, .bytes = byte_buffer(inlined ? work.size() : 0)};
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const auto source = asking.staged ? staged_view(work, index) : tensors[index];
    if (inlined || source.elements() == 0) {
      content.tensors.push_back({0, 0, source.type, source.shape, source.strides});
      if (source.elements() != 0)
        gather(&content.bytes[work.offsets[index]], source, {0, source.bytes()},
               {work.order.kernels.cached, 1});
      continue;
    }
    auto exposed = host_.path(asking.link.path).expose(asking.link.channel, source);
    if (!exposed && exposed.error().code == errc::not_implemented && !asking.staged &&
        !work.in_pool) {
      asking.holds.clear();
      asking.staged = true;
      return grant(work, asking);
    }
    TOWPATH_CHECK(exposed);
    content.tensors.push_back(std::move(exposed->remote));
    asking.holds.push_back(std::move(exposed->hold));
  }
  asking.granted = true;
  return content;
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
  const auto end =
      std::min(work.size(), work.staged_bytes + (followed ? followed_stage_step : lone_stage_step));
  std::vector<std::tuple<tensor_view, tensor_view, byte_range>> copies;
  for (std::size_t index = 0; index < work.order.tensors.size(); ++index) {
    const auto& source = work.order.tensors[index];
    const auto start = work.offsets[index];
    const auto clamp = [&](std::uint64_t at) {
      return std::clamp<std::uint64_t>(at, start, start + source.bytes()) - start;
    };
    if (const byte_range part{clamp(work.staged_bytes), clamp(end)}; part.size() != 0)
      copies.emplace_back(staged_view(work, index), source, part);
  }
  // A receiver that follows closely needs a core of its own.
  const auto plan = plan_copy(work.order.kernels, work.size(), {.threads = followed ? 1U : 0U});
  run_for(
      work,
      [copies = std::move(copies), plan, kernels = work.order.kernels, way = work.order.gpu.way,
       memory = pool_.memory()](const gpu::stop_check& stopped) -> status {
        for (const auto& [into, from, part] : copies)
          if (gpu::holds(from))
            TOWPATH_CHECK(stage_from_gpu(*way, *memory, into, from, part, kernels, stopped));
          else
            copy_range(into, from, part, plan);
        return {};
      },
      [end](put& staged) { staged.staged_bytes = end; });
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
  pool_.cancel(work.order.facts.id);
  queued_.erase(work.order.facts.id);
  if (const auto window = windows_.find(work.order.ranks); window != windows_.end())
    window->second.cancel(work.order.facts.id);
  if (work.staging && work.staging->stop())
    work.staging = nullptr;
  std::erase_if(work.readers, [this](const auto& each) {
    if (each.second.call)
      send_reply(each.second.link, *each.second.call, {gone()});
    return !each.second.borrows();
  });
}

void publisher::send_reply(link_id link, std::uint64_t call, const reply& content) {
  host_.post_frame(link, {frame_kind::reply, call, encode(content)});
}

} // namespace towpath::detail::relay
