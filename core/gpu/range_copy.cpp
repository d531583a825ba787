#include <towpath/core/gpu/range_copy.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/transfer_errors.hpp>

#include <bit>

namespace towpath::gpu {
namespace {

// A stop is noticed after this much, which takes milliseconds on the slowest bus.
constexpr std::uint64_t direct_piece_bytes = std::uint64_t{1} << 30U;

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
  TOWPATH_CHECK(queue_copy(*lane_->queue, to_gpu ? *tensor_ : staged, to_gpu ? staged : *tensor_,
                           piece(index)));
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
  const auto on_cpu = [&](const tensor_view& staged, byte_range piece) {
    towpath::copy_range(holds(destination) ? staged : destination, holds(source) ? staged : source,
                        piece, plan_copy(kernels, piece.size()));
    return status{};
  };
  return holds(destination) ? upload(way, destination, range, on_cpu, stopped)
                            : download(way, source, range, on_cpu, stopped);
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
    return copy_directly(*to.way, destination, staged, piece);
  };
  return download(*from.way, source, all, onward, stopped);
}

} // namespace towpath::gpu
