#include <towpath/core/gpu/range_copy.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/transfer_errors.hpp>

#include <bit>

namespace towpath::gpu {
namespace {

// A stop is noticed after this much, which takes milliseconds on the slowest bus.
constexpr std::uint64_t direct_piece_bytes = std::uint64_t{1} << 30U;

// Nobody follows such a copy, so its pieces only bound how late a stop is noticed.
constexpr std::uint64_t unfollowed_piece_bytes = std::uint64_t{64} << 20U;

// The bus stays busy for this many pieces while the thread that feeds it wakes up.
constexpr std::size_t pieces_ahead = 4;

/// With the fewest axes. The first counts bytes.
unit_stream byte_stream_of(const tensor_view& tensor) {
  const auto element = size_of(tensor.type);
  unit_stream made{address_of(tensor.data), 1, {element}, {1}};
  for (auto axis = tensor.shape.size(); axis-- > 0;) {
    const auto stride = tensor.strides[axis] * static_cast<std::int64_t>(element);
    const auto last = made.axes - 1;
    if (tensor.shape[axis] == 1 ||
        stride == made.strides[last] * static_cast<std::int64_t>(made.counts[last])) {
      made.counts[last] *= tensor.shape[axis];
    } else {
      made.counts[made.axes] = tensor.shape[axis];
      made.strides[made.axes++] = stride;
    }
  }
  return made;
}

status queue_copy(stream& queue, const tensor_view& destination, const tensor_view& source,
                  byte_range range) {
  strided_job work{byte_stream_of(destination), byte_stream_of(source)};
  if (work.to.axes == 1 && work.from.axes == 1)
    return queue.copy(work.to.start + range.begin, work.from.start + range.begin, range.size());
  auto bits = sizeof(two_words) | range.begin | range.end;
  for (const auto* side : {&work.to, &work.from}) {
    bits |= side->start | (side->axes > 1 ? side->counts[0] : 0);
    for (std::uint32_t axis = 1; axis < side->axes; ++axis)
      bits |= side->strides[axis];
  }
  work.unit = 1U << std::countr_zero(bits);
  for (auto* side : {&work.to, &work.from}) {
    side->counts[0] /= work.unit;
    side->strides[0] = work.unit;
  }
  work.first = range.begin / work.unit;
  work.end = range.end / work.unit;
  return queue.launch(work);
}

/// Queues a copy between a tensor on the GPU and a contiguous one in pinned memory. A strided
/// tensor is packed in the GPU's own memory, since a kernel that crossed the bus would keep its
/// multiprocessors from the engine for as long as the bus takes.
status queue_crossing(const port& way, lane& mine, const tensor_view& destination,
                      const tensor_view& source, byte_range range) {
  if ((holds(source) ? source : destination).is_contiguous())
    return queue_copy(*mine.queue, destination, source, range);
  TOWPATH_TRY(scratch, mine.scratch.of_size(std::min(range.size(), staged_piece_bytes)));
  for (std::size_t index = 0; index < range.pieces(staged_piece_bytes); ++index) {
    const auto piece = range.piece(index, staged_piece_bytes);
    const auto packed = window_on(way, source, piece.begin, scratch);
    TOWPATH_CHECK(queue_copy(*mine.queue, packed, source, piece));
    TOWPATH_CHECK(queue_copy(*mine.queue, destination, packed, piece));
  }
  return {};
}

/// The start of `range` that lies in one pinned allocation, which is all that one copy may span.
byte_range pinned_part(port& way, const tensor_view& on_cpu, byte_range range) {
  const auto first = address_of(on_cpu.data) + range.begin;
  const auto found = way.hardware().allocation_of(first);
  if (!found || !found->on_host || !found->covers(first, 1) || !on_cpu.is_contiguous())
    return {range.begin, range.begin};
  const auto size = std::min(range.size(), found->start + found->size - first);
  return {range.begin, range.begin + size - size % size_of(on_cpu.type)};
}

status check_running(const stop_check& stopped) {
  return stopped && stopped() ? transfer_stopped() : status{};
}

status hand_over(const staging_pipeline& pieces, std::size_t index, const piece_handler& handler,
                 const stop_check& stopped) {
  TOWPATH_CHECK(check_running(stopped));
  TOWPATH_TRY(staged, pieces.await_buffer(index));
  return handler(staged, pieces.piece(index));
}

} // namespace

result<staging_pipeline> staging_pipeline::open(port& way, const tensor_view& tensor,
                                                byte_range range) {
  TOWPATH_TRY(mine, way.take_lane());
  TOWPATH_TRY(buffers, mine->staging.of_size(std::min(range.size(), 2 * staged_piece_bytes)));
  staging_pipeline made;
  made.way_ = &way;
  made.lane_ = mine;
  made.tensor_ = &tensor;
  made.range_ = range;
  made.buffers_ = buffers;
  return made;
}

result<tensor_view> staging_pipeline::await_buffer(std::size_t index) const {
  if (copied_[index % 2])
    TOWPATH_CHECK(copied_[index % 2]->wait());
  return window(index);
}

status staging_pipeline::queue(std::size_t index, bool to_gpu) {
  const auto staged = window(index);
  TOWPATH_CHECK(queue_crossing(*way_, *lane_, to_gpu ? *tensor_ : staged,
                               to_gpu ? staged : *tensor_, piece(index)));
  TOWPATH_TRY(copied, lane_->queue->record());
  copied_[index % 2] = copied;
  return {};
}

status staging_pipeline::finish(const status& so_far) const {
  return lane_->finish(so_far);
}

tensor_view staging_pipeline::window(std::size_t index) const {
  return window_on(*tensor_, piece(index).begin, buffers_ + index % 2 * staged_piece_bytes);
}

tensor_view window_on(const tensor_view& like, std::uint64_t begin, std::uint64_t start) {
  return tensor_view::contiguous(pointer_to(start - begin), like.type, {like.elements()});
}

tensor_view window_on(const port& way, const tensor_view& like, std::uint64_t begin,
                      std::uint64_t start) {
  auto made = window_on(like, begin, start);
  made.device = way.id();
  return made;
}

status upload(port& way, const tensor_view& destination, byte_range range,
              const piece_handler& fill, const stop_check& stopped) {
  TOWPATH_TRY(pieces, staging_pipeline::open(way, destination, range));
  status outcome;
  for (std::size_t index = 0; outcome && index < pieces.size(); ++index) {
    outcome = hand_over(pieces, index, fill, stopped);
    if (outcome)
      outcome = pieces.queue(index, true);
  }
  return pieces.finish(outcome);
}

status download(port& way, const tensor_view& source, byte_range range, const piece_handler& take,
                const stop_check& stopped) {
  TOWPATH_TRY(pieces, staging_pipeline::open(way, source, range));
  status outcome;
  for (std::size_t index = 0; outcome && index <= pieces.size(); ++index) {
    if (index < pieces.size())
      outcome = pieces.queue(index, false);
    if (outcome && index > 0)
      outcome = hand_over(pieces, index - 1, take, stopped);
  }
  return pieces.finish(outcome);
}

status bus_copier::add(const tensor_view& destination, const tensor_view& source, byte_range range,
                       std::uint64_t start) {
  while (range.size() != 0) {
    const auto pinned = pinned_part(way_, holds(source) ? destination : source, range);
    if (pinned.size() == 0)
      return add_unpinned(destination, source, range, start);
    TOWPATH_CHECK(add_pinned(destination, source, pinned, start));
    range.begin = pinned.end;
  }
  return {};
}

status bus_copier::add_pinned(const tensor_view& destination, const tensor_view& source,
                              byte_range range, std::uint64_t start) {
  if (!lane_) {
    TOWPATH_TRY(taken, way_.take_lane());
    lane_ = taken;
  }
  const auto piece_bytes = on_progress_ ? staged_piece_bytes : unfollowed_piece_bytes;
  for (std::size_t index = 0; index < range.pieces(piece_bytes); ++index) {
    const auto piece = range.piece(index, piece_bytes);
    TOWPATH_CHECK(check_running(stopped_));
    TOWPATH_CHECK(queue_crossing(way_, *lane_, destination, source, piece));
    // Small tensors share an event.
    if ((unmarked_bytes_ += piece.size()) < piece_bytes)
      continue;
    unmarked_bytes_ = 0;
    TOWPATH_TRY(recorded, lane_->queue->record());
    marks_.push_back({recorded, start + piece.end});
    if (marks_.size() == pieces_ahead)
      TOWPATH_CHECK(await_oldest_mark());
  }
  return {};
}

status bus_copier::add_unpinned(const tensor_view& destination, const tensor_view& source,
                                byte_range range, std::uint64_t start) {
  // Progress is reported in order, so what came before has to arrive first.
  TOWPATH_CHECK(finish({}));
  if (holds(destination)) {
    const auto fill = [&](const tensor_view& staged, byte_range piece) {
      towpath::copy_range(staged, source, piece, plan_copy(kernels_, piece.size()));
      return status{};
    };
    return upload(way_, destination, range, fill, stopped_);
  }
  const auto take = [&](const tensor_view& staged, byte_range piece) {
    towpath::copy_range(destination, staged, piece, plan_copy(kernels_, piece.size()));
    if (on_progress_ && piece.size() == staged_piece_bytes)
      on_progress_(start + piece.end);
    return status{};
  };
  return download(way_, source, range, take, stopped_);
}

status bus_copier::await_oldest_mark() {
  TOWPATH_CHECK(marks_.front().reached->wait());
  if (on_progress_)
    on_progress_(marks_.front().position);
  marks_.pop_front();
  return {};
}

status bus_copier::finish(const status& so_far) {
  auto outcome = so_far;
  while (outcome && on_progress_ && !marks_.empty())
    outcome = await_oldest_mark();
  marks_.clear();
  return lane_ ? std::exchange(lane_, nullptr)->finish(outcome) : outcome;
}

status copy_directly(port& way, const tensor_view& destination, const tensor_view& source,
                     byte_range range, const stop_check& stopped) {
  TOWPATH_TRY(mine, way.take_lane());
  for (std::size_t index = 0; index < range.pieces(direct_piece_bytes); ++index) {
    TOWPATH_CHECK(check_running(stopped));
    TOWPATH_CHECK(mine->finish(
        queue_copy(*mine->queue, destination, source, range.piece(index, direct_piece_bytes))));
  }
  return {};
}

status copy_range(port& way, const tensor_view& destination, const tensor_view& source,
                  byte_range range, const copy_kernels& kernels, const stop_check& stopped) {
  if (holds(destination) && holds(source))
    return copy_directly(way, destination, source, range, stopped);
  bus_copier copier{way, kernels, stopped};
  return copier.finish(copier.add(destination, source, range));
}

status copy_tensor(const tensor_view& destination, const tensor_view& source,
                   const copy_kernels& kernels, const stop_check& stopped) {
  access to;
  access from;
  TOWPATH_CHECK(to.add(destination));
  TOWPATH_CHECK(from.add(source));
  TOWPATH_CHECK(to.wait_until_ready(stopped));
  TOWPATH_CHECK(from.wait_until_ready(stopped));
  const byte_range all{0, source.bytes()};
  if (!to || !from || to.way == from.way)
    return copy_range(to ? *to.way : *from.way, destination, source, all, kernels, stopped);
  const auto onward = [&](const tensor_view& staged, byte_range piece) {
    return copy_range(*to.way, destination, staged, piece, kernels);
  };
  return download(*from.way, source, all, onward, stopped);
}

} // namespace towpath::gpu
