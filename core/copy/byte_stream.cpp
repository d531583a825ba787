#include <towpath/core/copy/byte_stream.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/per_thread.hpp>
#include <towpath/core/os/thread_pool.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/core/units.hpp>

#include <atomic>

namespace towpath {
namespace {

constexpr std::uint64_t min_long_run = 1024;

// One page table's worth, so that threads that pin a peer's pages do not wait for each other's
// lock.
constexpr std::size_t pieces_per_large_task = 4;
constexpr std::size_t min_large_tasks = 16;

struct run_shape {
  /// The axes before this one count the runs.
  std::size_t first_axis;
  std::uint64_t bytes;
};

run_shape run_shape_of(const tensor_view& tensor) {
  std::int64_t elements = 1;
  auto axis = tensor.shape.size();
  for (; axis > 0 && (tensor.shape[axis - 1] == 1 || tensor.strides[axis - 1] == elements); --axis)
    elements *= tensor.shape[axis - 1];
  return {axis, elements * size_of(tensor.type)};
}

/// Covers the elements from `begin` to `end` with the fewest sub-tensors, and visits each with the
/// position of its first element.
template <class Visit>
void each_box(const tensor_view& tensor, std::int64_t begin, std::int64_t end, Visit visit) {
  const auto element = static_cast<std::int64_t>(size_of(tensor.type));
  while (begin < end) {
    auto box = tensor;
    std::int64_t elements = 1;
    std::int64_t offset = 0;
    bool whole_rows = true;
    auto rest = begin;
    for (auto axis = tensor.shape.size(); axis-- > 0; rest /= tensor.shape[axis]) {
      const auto index = rest % tensor.shape[axis];
      offset += index * tensor.strides[axis];
      box.shape[axis] =
          whole_rows ? std::min(tensor.shape[axis] - index, (end - begin) / elements) : 1;
      elements *= box.shape[axis];
      whole_rows = whole_rows && box.shape[axis] == tensor.shape[axis];
    }
    box.data = static_cast<std::byte*>(tensor.data) + offset * element;
    visit(box, begin);
    begin += elements;
  }
}

void exchange(std::byte* flat, const tensor_view& tensor, byte_range range, const copy_plan& plan,
              bool into_flat) {
  if (plan.threads == 1 && range.size() != 0 && tensor.is_contiguous()) {
    auto* own = static_cast<std::byte*>(tensor.data) + range.begin;
    plan.kernel.copy(into_flat ? flat : own, into_flat ? own : flat, range.size(),
                     prefetch_distance, prefetch_distance);
    return plan.kernel.fence();
  }
  const auto element = size_of(tensor.type);
  each_box(tensor, static_cast<std::int64_t>(range.begin / element),
           static_cast<std::int64_t>(range.end / element),
           [&](const tensor_view& box, std::int64_t first) {
             const auto dense = tensor_view::contiguous(flat + (first * element - range.begin),
                                                        box.type, box.shape);
             run_strided_copy(into_flat ? dense : box, into_flat ? box : dense, plan);
           });
}

/// One piece's worth for each thread, which stays in its cache.
std::byte* bounce_buffer() {
  auto& buffer = per_thread<std::vector<std::byte>, struct bounce_tag>();
  buffer.resize(copy_piece_bytes);
  return buffer.data();
}

} // namespace

std::size_t byte_range::pieces(std::uint64_t piece_bytes) const {
  return divide_up(size(), piece_bytes);
}

byte_range byte_range::piece(std::size_t index, std::uint64_t piece_bytes) const {
  return {begin + index * piece_bytes, std::min(end, begin + (index + 1) * piece_bytes)};
}

bool has_long_runs(const tensor_view& tensor) {
  return tensor.is_contiguous() || run_shape_of(tensor).bytes >= min_long_run;
}

std::vector<iovec> runs_of(const tensor_view& tensor, byte_range range) {
  const auto run = run_shape_of(tensor);
  const auto element = static_cast<std::int64_t>(size_of(tensor.type));
  std::vector<iovec> runs;
  for (auto at = range.begin; at < range.end; at += runs.back().iov_len) {
    auto offset = static_cast<std::int64_t>(at % run.bytes);
    auto rest = static_cast<std::int64_t>(at / run.bytes);
    for (auto axis = run.first_axis; axis-- > 0; rest /= tensor.shape[axis])
      offset += rest % tensor.shape[axis] * tensor.strides[axis] * element;
    runs.push_back({static_cast<std::byte*>(tensor.data) + offset,
                    std::min(run.bytes - at % run.bytes, range.end - at)});
  }
  return runs;
}

std::pair<std::int64_t, std::int64_t> reach_of(const tensor_view& tensor) {
  const auto element = static_cast<std::int64_t>(size_of(tensor.type));
  std::pair<std::int64_t, std::int64_t> reach{0, element};
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    const auto span = (tensor.shape[axis] - 1) * tensor.strides[axis] * element;
    (span < 0 ? reach.first : reach.second) += span;
  }
  return reach;
}

void gather(std::byte* flat, const tensor_view& source, byte_range range, const copy_plan& plan) {
  exchange(flat, source, range, plan, true);
}

void scatter(const tensor_view& destination, const std::byte* flat, byte_range range,
             const copy_plan& plan) {
  exchange(const_cast<std::byte*>(flat), destination, range, plan, false);
}

void copy_range(const tensor_view& destination, const tensor_view& source, byte_range range,
                const copy_plan& plan) {
  if (range.size() == 0)
    return;
  if (source.is_contiguous())
    return scatter(destination, static_cast<const std::byte*>(source.data) + range.begin, range,
                   plan);
  if (destination.is_contiguous())
    return gather(static_cast<std::byte*>(destination.data) + range.begin, source, range, plan);
  for (std::size_t index = 0; index < range.pieces(); ++index) {
    gather(bounce_buffer(), source, range.piece(index), {portable_copy_kernels.cached, 1});
    scatter(destination, bounce_buffer(), range.piece(index), plan);
  }
}

status fill_piece(const tensor_view& destination, byte_range piece, const copy_kernel& kernel,
                  const std::function<status(std::vector<iovec>)>& fill) {
  if (has_long_runs(destination))
    return fill(runs_of(destination, piece));
  TOWPATH_CHECK(fill({{bounce_buffer(), piece.size()}}));
  scatter(destination, bounce_buffer(), piece, {kernel, 1});
  return {};
}

status for_each_piece(byte_range range, unsigned threads, const std::function<bool()>& stopped,
                      const std::function<status(byte_range)>& work) {
  std::atomic<bool> failed{false};
  status first_failure;
  const auto pieces = range.pieces();
  const auto step = std::clamp<std::size_t>(pieces / min_large_tasks, 1, pieces_per_large_task);
  parallel_for(divide_up(pieces, step), threads, [&](std::size_t task) {
    for (auto index = task * step; index < std::min(pieces, (task + 1) * step) && !failed;
         ++index) {
      auto outcome = stopped && stopped() ? transfer_stopped() : work(range.piece(index));
      if (!outcome && !failed.exchange(true))
        first_failure = std::move(outcome);
    }
  });
  return first_failure;
}

} // namespace towpath
