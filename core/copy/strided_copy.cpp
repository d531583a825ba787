#include <towpath/core/strided_copy.hpp>

#include <towpath/core/copy/copy_plan.hpp>
#include <towpath/core/copy/overlap.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/range_copy.hpp>
#include <towpath/core/os/thread_pool.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>
#include <cstring>

namespace towpath {
namespace {

// A square of this many short runs fits the first-level cache on both sides of a transpose.
constexpr std::int64_t transpose_tile = 32;

/// One loop of a copy, with strides in bytes.
struct loop {
  std::int64_t count = 1;
  std::int64_t to = 0;
  std::int64_t from = 0;
};

/// A copy reduced to its fewest loops: `outer` around `rows` around `columns` around one run.
struct loop_nest {
  std::vector<loop> outer;
  loop rows;
  loop columns;
  std::int64_t run = 0;
};

loop take_last(std::vector<loop>& loops) {
  if (loops.empty())
    return {};
  const auto last = loops.back();
  loops.pop_back();
  return last;
}

loop_nest merge_runs(const tensor_view& destination, const tensor_view& source) {
  const auto element = static_cast<std::int64_t>(size_of(source.type));
  std::vector<loop> axes;
  for (std::size_t axis = 0; axis < source.shape.size(); ++axis)
    if (source.shape[axis] > 1)
      axes.push_back({source.shape[axis], destination.strides[axis] * element,
                      source.strides[axis] * element});
  std::ranges::sort(axes, std::greater{}, [](const loop& axis) { return std::abs(axis.to); });

  loop_nest nest{.run = element};
  for (const auto& axis : axes) {
    auto* last = nest.outer.empty() ? nullptr : &nest.outer.back();
    if (last != nullptr && last->to == axis.to * axis.count && last->from == axis.from * axis.count)
      *last = {last->count * axis.count, axis.to, axis.from};
    else
      nest.outer.push_back(axis);
  }
  if (!nest.outer.empty() && nest.outer.back().to == element && nest.outer.back().from == element)
    nest.run *= take_last(nest.outer).count;
  nest.columns = take_last(nest.outer);
  // Short runs waste most of each source line unless the rows walk the source's densest axis.
  if (nest.run < std::int64_t{cache_line} && !nest.outer.empty())
    std::iter_swap(nest.outer.end() - 1,
                   std::ranges::min_element(nest.outer, {},
                                            [](const loop& axis) { return std::abs(axis.from); }));
  nest.rows = take_last(nest.outer);
  return nest;
}

/// `Size` is the run's size, or zero if that is known only at run time.
template <std::size_t Size>
void copy_short_runs(std::byte* to, const std::byte* from, loop rows, loop columns,
                     std::size_t run) {
  for (std::int64_t first = 0; first < columns.count; first += transpose_tile) {
    const auto last = std::min(first + transpose_tile, columns.count);
    for (std::int64_t row = 0; row < rows.count; ++row)
      for (auto column = first; column < last; ++column)
        std::memcpy(to + row * rows.to + column * columns.to,
                    from + row * rows.from + column * columns.from, Size != 0 ? Size : run);
  }
}

void copy_tile(const copy_kernel& kernel, std::byte* to, const std::byte* from, loop rows,
               loop columns, std::size_t run) {
  switch (run) {
  case 1:
    return copy_short_runs<1>(to, from, rows, columns, run);
  case 2:
    return copy_short_runs<2>(to, from, rows, columns, run);
  case 4:
    return copy_short_runs<4>(to, from, rows, columns, run);
  case 8:
    return copy_short_runs<8>(to, from, rows, columns, run);
  default:
    if (run < cache_line)
      return copy_short_runs<0>(to, from, rows, columns, run);
  }
  const auto runs_ahead = static_cast<std::int64_t>(divide_up(prefetch_distance, run));
  const bool long_runs = run > 2 * prefetch_distance;
  const auto to_ahead = long_runs ? prefetch_distance : runs_ahead * columns.to;
  const auto from_ahead = long_runs ? prefetch_distance : runs_ahead * columns.from;
  for (std::int64_t row = 0; row < rows.count; ++row)
    for (std::int64_t column = 0; column < columns.count; ++column)
      kernel.copy(to + row * rows.to + column * columns.to,
                  from + row * rows.from + column * columns.from, run, to_ahead, from_ahead);
}

/// Cuts one loop into steps, and gives each step's start and length.
struct cut {
  std::int64_t count;
  std::int64_t step;

  std::int64_t steps() const { return (count + step - 1) / step; }

  /// Takes this loop's digit off a tile's number.
  std::pair<std::int64_t, std::int64_t> take(std::int64_t& tile) const {
    const auto first = tile % steps() * step;
    tile /= steps();
    return {first, std::min(step, count - first)};
  }
};

void run_nest(const loop_nest& nest, std::byte* to, const std::byte* from, const copy_plan& plan) {
  constexpr auto piece = static_cast<std::int64_t>(copy_piece_bytes);
  const cut bytes{nest.run, std::min(nest.run, piece)};
  const cut rows{nest.rows.count, nest.run < std::int64_t{cache_line}
                                      ? std::min(nest.rows.count, transpose_tile)
                                      : 1};
  const cut columns{nest.columns.count,
                    std::min(nest.columns.count, piece / bytes.step / rows.step)};
  auto tiles = bytes.steps() * columns.steps() * rows.steps();
  for (const auto& axis : nest.outer)
    tiles *= axis.count;
  const cut tasks{tiles, piece / (bytes.step * columns.step * rows.step)};

  parallel_for(tasks.steps(), plan.threads, [&](std::size_t task) {
    auto task_number = static_cast<std::int64_t>(task);
    const auto [first_tile, tile_count] = tasks.take(task_number);
    for (auto tile = first_tile; tile < first_tile + tile_count; ++tile) {
      auto rest = tile;
      const auto [first_byte, byte_count] = bytes.take(rest);
      const auto [first_column, column_count] = columns.take(rest);
      const auto [first_row, row_count] = rows.take(rest);
      auto to_offset = first_byte + first_column * nest.columns.to + first_row * nest.rows.to;
      auto from_offset = first_byte + first_column * nest.columns.from + first_row * nest.rows.from;
      for (auto axis = nest.outer.rbegin(); axis != nest.outer.rend(); ++axis) {
        to_offset += rest % axis->count * axis->to;
        from_offset += rest % axis->count * axis->from;
        rest /= axis->count;
      }
      copy_tile(plan.kernel, to + to_offset, from + from_offset,
                {row_count, nest.rows.to, nest.rows.from},
                {column_count, nest.columns.to, nest.columns.from}, byte_count);
    }
    plan.kernel.fence();
  });
}

} // namespace

void run_strided_copy(const tensor_view& destination, const tensor_view& source,
                      const copy_plan& plan) {
  if (source.elements() != 0)
    run_nest(merge_runs(destination, source), static_cast<std::byte*>(destination.data),
             static_cast<const std::byte*>(source.data), plan);
}

status strided_copy(const tensor_view& destination, const tensor_view& source,
                    const copy_options& options) {
  if (auto valid = destination.validate_writable(); !valid)
    return about("destination", valid.error());
  if (auto valid = source.validate(); !valid)
    return about("source", valid.error());
  if (destination.type != source.type || destination.shape != source.shape)
    return fail(errc::invalid_argument, "cannot copy {} {} into {} {}", to_string(source.type),
                format_shape(source.shape), to_string(destination.type),
                format_shape(destination.shape));
  if (is_same_view(destination, source))
    return {};
  if (overlap(destination, source))
    return fail(errc::invalid_argument,
                "the destination overlaps the source; copy to other memory");
  TOWPATH_TRY(kernels, select_copy_kernels());
  if (gpu::holds(destination) || gpu::holds(source))
    return gpu::copy_tensor(destination, source, kernels);
  run_strided_copy(destination, source, plan_copy(kernels, source.bytes(), options));
  return {};
}

} // namespace towpath
