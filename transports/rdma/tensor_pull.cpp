#include <towpath/transports/rdma/tensor_pull.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/range_copy.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/core/units.hpp>

namespace towpath::rdma {
namespace {

// Chunks are posted in order of arrival, so a large pull goes in batches to let other pulls by.
constexpr std::uint64_t in_place_batch_bytes = 8 * mib;
constexpr std::size_t batches_in_flight = 8;

using buffer_finder = std::function<std::byte*(std::size_t index)>;

/// Keeps batches of `range` in flight, and calls `arrived` for each in turn.
status read_batches(connection& link, const region& keys, const remote_place& source,
                    byte_range range, std::uint64_t batch_bytes, const buffer_finder& buffer_of,
                    const std::function<status(std::size_t index)>& arrived,
                    const gpu::stop_check& stopped) {
  move_window moves{link};
  const auto count = range.pieces(batch_bytes);
  for (std::size_t index = 0, posted = 0; index < count; ++index) {
    if (stopped && stopped())
      return transfer_stopped();
    for (; posted < std::min(count, index + batches_in_flight); ++posted) {
      const auto batch = range.piece(posted, batch_bytes);
      move_order order{.local = &keys, .remote = &source};
      order.add(buffer_of(posted), batch.begin, batch.size());
      moves.push(std::move(order));
    }
    TOWPATH_CHECK(moves.pop(stopped));
    TOWPATH_CHECK(arrived(index));
  }
  return {};
}

} // namespace

status pull_in_place(connection& link, const region& keys, const remote_place& source,
                     const pull_request& request, const gpu::stop_check& stopped) {
  const auto buffer_of = [&request](std::size_t index) {
    return static_cast<std::byte*>(request.destination.data) +
           request.range.piece(index, in_place_batch_bytes).begin;
  };
  return read_batches(
      link, keys, source, request.range, in_place_batch_bytes, buffer_of,
      [](std::size_t) { return status{}; }, stopped);
}

status pull_through_ring(connection& link, ring_pool& rings, const remote_place& source,
                         const pull_request& request, const gpu::stop_check& stopped) {
  const auto& into = request.destination;
  const auto way = gpu::holds(into) ? request.gpu.way : nullptr;
  TOWPATH_TRY(ring, rings.take({way, way != nullptr}, 0));
  const auto batch_bytes = ring->size() / batches_in_flight;
  const auto buffer_of = [&](std::size_t index) {
    return ring->bytes().memory.data() + index % batches_in_flight * batch_bytes;
  };
  const auto copy_on = [&](std::size_t index) -> status {
    const auto batch = request.range.piece(index, batch_bytes);
    if (!way) {
      return for_each_piece(batch, plan_copy(request.kernels, batch.size()).threads, stopped,
                            [&](byte_range piece) {
                              scatter(into, buffer_of(index) + (piece.begin - batch.begin), piece,
                                      {request.kernels.cached, 1});
                              return status{};
                            });
    }
    const auto start = gpu::address_of(buffer_of(index));
    return gpu::copy_range(*way, into,
                           ring->where().on_gpu ? gpu::window_on(*way, into, batch.begin, start)
                                                : gpu::window_on(into, batch.begin, start),
                           batch, request.kernels);
  };
  return read_batches(link, ring->bytes(), source, request.range, batch_bytes, buffer_of, copy_on,
                      stopped);
}

} // namespace towpath::rdma
