#include <towpath/transports/arena.hpp>

#include <towpath/core/copy/cold_memory.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/paged_copy.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/transports/arena_pins.hpp>
#include <towpath/transports/staged_transfer.hpp>

#include <algorithm>
#include <atomic>

namespace towpath {
namespace {

std::atomic_ref<std::uint64_t> counter(const shared_file& guards, std::uint32_t guard) {
  return std::atomic_ref{reinterpret_cast<std::uint64_t*>(guards.data())[guard]};
}

} // namespace

result<std::shared_ptr<arena>> arena::create(std::uint64_t size, std::uint64_t guards,
                                             incarnation id) {
  TOWPATH_CHECK(check_memory(size, "the shared-memory arena"));
  TOWPATH_TRY(bytes, shared_file::create("towpath-arena", size, shared_file::mode::resident));
  TOWPATH_TRY(counters, shared_file::create("towpath-guards", guards * sizeof(std::uint64_t),
                                            shared_file::mode::sparse_owner_writes));
  return std::make_shared<arena>(id, std::move(bytes), std::move(counters));
}

result<std::shared_ptr<arena>> arena::attach(incarnation id, unique_fd bytes, unique_fd guards) {
  TOWPATH_TRY(data, shared_file::attach(std::move(bytes), true));
  TOWPATH_TRY(counters, shared_file::attach(std::move(guards), false));
  return std::make_shared<arena>(id, std::move(data), std::move(counters));
}

arena::arena(incarnation id, shared_file bytes, shared_file guards)
    : id_(id), bytes_(std::move(bytes)), guards_(std::move(guards)),
      pins_(std::make_shared<arena_pins>(std::span{bytes_.data(), bytes_.size()}, segment_bytes)) {}

arena::~arena() {
  arena_pins::release(std::move(pins_), std::move(bytes_));
}

extent arena::extent_at(std::uint64_t offset, std::uint64_t size) {
  return {static_cast<std::uint32_t>(offset / segment_bytes),
          static_cast<std::uint32_t>(offset % segment_bytes), static_cast<std::uint32_t>(size)};
}

std::uint64_t arena::generation(std::uint32_t guard) const {
  return counter(guards_, guard).load(std::memory_order_acquire);
}

void arena::advance(std::uint32_t guard) {
  // A writer learns of the bytes only through a later frame, which orders this before its stores.
  counter(guards_, guard).store(generation(guard) + 1, std::memory_order_release);
}

status arena_shape::check(const transfer_request& request) const {
  const auto& remote = request.remote;
  if (remote.owner != id)
    return fail(errc::stale_handle, "the locations belong to another run of the peer");
  if (request.pages.size() != remote.locations.size())
    return fail(errc::protocol, "{} locations were given for {} records", remote.locations.size(),
                request.pages.size());
  std::span rest{remote.extents};
  for (const auto& place : remote.locations) {
    if (place.guard >= guards || place.extents > rest.size())
      return fail(errc::protocol, "a location names a guard or an extent that does not exist");
    std::uint64_t total = 0;
    for (const auto& piece : rest.first(place.extents)) {
      if (arena::offset_of(piece) + piece.size > bytes)
        return fail(errc::protocol, "a location lies outside the peer's arena");
      total += piece.size;
    }
    if (total < request.layout->record_bytes)
      return fail(errc::protocol, "a location has {} bytes, but {} are to be moved", total,
                  request.layout->record_bytes);
    rest = rest.subspan(place.extents);
  }
  return {};
}

std::optional<std::uint64_t> arena::offset_of(const tensor_view& tensor) const {
  const auto offset = reinterpret_cast<std::uintptr_t>(tensor.data) -
                      reinterpret_cast<std::uintptr_t>(bytes_.data());
  const auto [lowest, highest] = reach_of(tensor);
  if (offset >= bytes_.size() || offset < static_cast<std::uint64_t>(-lowest) ||
      offset + highest > bytes_.size())
    return std::nullopt;
  return offset;
}

result<tensor_view> arena::view_of(const remote_tensor& tensor) const {
  auto view =
      tensor.view_at(bytes_.data() + std::min<std::uint64_t>(tensor.address, bytes_.size()));
  if (!view.validate() || view.elements() == 0 || !offset_of(view))
    return fail(errc::protocol, "a tensor lies outside the peer's arena");
  return view;
}

std::size_t arena::count_current(const location_list& remote) const {
#if !defined(__SANITIZE_THREAD__)
  // Keeps a copy's loads ahead of the guards'. TSan has no model for a fence.
  std::atomic_thread_fence(std::memory_order_acquire);
#endif
  const auto stale = std::ranges::find_if(remote.locations, [this](const location& place) {
    return generation(place.guard) != place.generation;
  });
  return stale - remote.locations.begin();
}

result<transfer_report> arena::transfer(const transfer_request& request,
                                        const std::function<bool()>& stopped) const {
  const auto& remote = request.remote;
  TOWPATH_CHECK(shape().check(request));
  packed_records records;
  records.spans.reserve(remote.extents.size());
  std::uint32_t first = 0;
  for (const auto& place : remote.locations)
    records.first_span.push_back(std::exchange(first, first + place.extents));
  for (const auto& piece : std::span{remote.extents}.first(first))
    records.spans.emplace_back(bytes_.data() + offset_of(piece), piece.size);
  const bool writing = request.direction == transfer_direction::write;
  if (writing && count_current(remote) != remote.locations.size())
    return write_lease_ended();
  if (request.gpu)
    return transfer_with_gpu(request, records, stopped);
  const auto stores = stores_for_cold_memory(request.pages.size() * request.layout->record_bytes);
  auto checksums =
      packed_copy(writing ? copy_direction::pack : copy_direction::unpack, *request.layout,
                  request.pages, records, request.kernels, stopped, {.stores = stores});
  if (!checksums)
    return transfer_stopped();
  return transfer_report{std::move(*checksums), count_current(remote)};
}

bool arena::pin(gpu::port& way, std::uint64_t offset) const {
  return pins_->ask(way, offset / segment_bytes);
}

result<transfer_report> arena::transfer_with_gpu(const transfer_request& request,
                                                 const packed_records& records,
                                                 const std::function<bool()>& stopped) const {
  const bool writing = request.direction == transfer_direction::write;
  auto& way = *request.gpu.way;
  // Every segment is asked for, so that all of this request's are pinned before the others.
  bool pinned = true;
  for (const auto piece : records.spans)
    for (auto at = static_cast<std::uint64_t>(piece.data() - bytes_.data()),
              end = at + piece.size();
         at < end; at = round_up(at + 1, segment_bytes))
      pinned = pin(way, at) && pinned;
  const auto report_stage = [&](std::size_t stage) {
    if (request.on_stage && count_current(request.remote) == request.pages.size())
      request.on_stage(stage);
  };
  if (!pinned) {
    TOWPATH_TRY(checksums, staged_transfer(*this, request, report_stage, stopped));
    return transfer_report{std::move(checksums), count_current(request.remote)};
  }
  TOWPATH_TRY(mine, way.take_lane());
  TOWPATH_TRY(checksums,
              gpu::paged_copy(*mine, writing ? copy_direction::pack : copy_direction::unpack,
                              *request.layout, request.pages, records, request.kernels,
                              {.stage_ends = request.stage_ends,
                               .on_stage = report_stage,
                               .segments = {bytes_.data(), segment_bytes},
                               .stopped = stopped}));
  return transfer_report{std::move(checksums), count_current(request.remote)};
}

} // namespace towpath
