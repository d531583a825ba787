#include <towpath/experts/host/engine.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/host/gpu_engine.hpp>
#include <towpath/experts/weights/floats.hpp>
#include <towpath/experts/weights/packing.hpp>

#include <algorithm>
#include <atomic>
#include <deque>

namespace towpath::detail::experts {
namespace {

// As many rows as stay in a core's cache beside a band.
constexpr std::size_t max_chunk_rows = 72;
constexpr std::size_t max_middle_bytes = 16 * mib;

// A task's first band is not prefetched, so tasks are as long as an even finish allows.
constexpr std::size_t tasks_per_thread = 24;
constexpr std::size_t min_task_bytes = 64 * kib;
constexpr std::size_t tokens_per_task = 16;

operand_format operand_for(const expert_kernel& kernel, const expert_shape& shape, dtype type) {
  const auto weights = shape.format;
  if (weights == weight_format::int8 || weights == weight_format::int4)
    return operand_format::int8;
  return kernel.has_bf16_products && !shape.mixed && weights == weight_format::bf16 &&
                 type == dtype::bf16
             ? operand_format::bf16
             : operand_format::f32;
}

std::size_t group_bytes(operand_format operand) {
  return operand_group_bytes_of[static_cast<int>(operand)];
}

/// An odd number of cache lines, so that a tile's rows do not compete for one set of the cache.
std::size_t row_bytes(std::size_t values, operand_format operand) {
  return (divide_up(divide_up(values, group_inputs) * group_bytes(operand), 64) | 1U) * 64;
}

status ensure(mapping& memory, std::size_t bytes) {
  return bytes > memory.size() ? memory.grow(round_up(bytes, page_size)) : status{};
}

using band_values = std::array<float, max_chunk_rows * band_outputs>;

void multiply(const expert_kernel& kernel, const packed_matrix& matrix, std::size_t band,
              operand_format operand, std::span<const std::byte* const> rows, band_values& out) {
  kernel.multiply({&matrix, band, operand, rows.data(), rows.size(), out.data()});
  for (std::size_t at = 0; matrix.bias != nullptr && at < rows.size() * band_outputs; ++at)
    out[at] += matrix.bias[band * band_outputs + at % band_outputs];
}

} // namespace

/// Some rows of one expert.
struct engine::chunk {
  std::span<const row_order> rows;
  std::vector<const std::byte*> inputs;
  std::vector<std::byte*> middles;
  std::atomic<std::size_t> gate_up_bands_done{0};
};

struct engine::wave {
  dtype type;
  operand_format operand;
  std::deque<chunk> chunks;
};

status engine::run(dtype type, std::span<const std::byte* const> tokens,
                   std::vector<row_order> rows) {
  if (kernel_.on_gpu)
    return run_on_gpu(shape_, type, tokens, std::move(rows));
  wave work{type, operand_for(kernel_, shape_, type)};
  const auto input_bytes = row_bytes(shape_.hidden, work.operand);
  const auto middle_bytes = row_bytes(shape_.intermediate, work.operand);
  const auto wave_rows =
      std::min(rows.size(), std::max(max_middle_bytes / middle_bytes, max_chunk_rows));
  TOWPATH_CHECK(ensure(inputs_, tokens.size() * input_bytes));
  TOWPATH_CHECK(ensure(middles_, wave_rows * middle_bytes));
  encode_tokens(type, work.operand, tokens);

  std::ranges::stable_sort(rows, {}, &row_order::weights);
  std::size_t used = 0;
  for (std::span rest{rows}; !rest.empty();) {
    const std::size_t same =
        std::ranges::upper_bound(rest, rest[0].weights, {}, &row_order::weights) - rest.begin();
    const auto count = divide_up(same, divide_up(same, max_chunk_rows));
    if (used + count > wave_rows) {
      run_wave(work);
      used = 0;
    }
    auto& next = work.chunks.emplace_back();
    next.rows = rest.first(count);
    for (const auto& row : next.rows) {
      next.inputs.push_back(inputs_.data() + row.token * input_bytes);
      next.middles.push_back(middles_.data() + used++ * middle_bytes);
    }
    rest = rest.subspan(count);
  }
  run_wave(work);
  return {};
}

void engine::encode_tokens(dtype type, operand_format operand,
                           std::span<const std::byte* const> tokens) {
  pool_.for_each(divide_up(tokens.size(), tokens_per_task), pool_.threads(), [&](std::size_t task) {
    std::vector<float> values(round_up(shape_.hidden, group_inputs));
    for (auto at = task * tokens_per_task;
         at < std::min(tokens.size(), (task + 1) * tokens_per_task); ++at) {
      widen(tokens[at], type, std::span{values}.first(shape_.hidden));
      kernel_.encode(values.data(), values.size() / group_inputs, operand,
                     inputs_.data() + at * row_bytes(shape_.hidden, operand));
    }
  });
}

/// Tasks begin in order, so one that needs a chunk's middle rows waits only for tasks under way.
void engine::run_wave(wave& work) {
  struct task {
    chunk* rows;
    bool down;
    std::size_t first_band;
    std::size_t last_band;
  };
  if (work.chunks.empty())
    return;
  const auto task_bytes = std::max(
      work.chunks.size() * shape_.bytes() / pool_.threads() / tasks_per_thread, min_task_bytes);
  std::vector<task> tasks;
  for (const bool down : {false, true})
    for (auto& each : work.chunks) {
      const auto& matrix = down ? each.rows[0].weights->down : each.rows[0].weights->gate_up;
      const bool is_last = down && &each == &work.chunks.back();
      const auto parts =
          std::min(matrix.bands, divide_up(data_bytes(matrix), task_bytes) * (is_last ? 8 : 1));
      for (std::size_t part = 0; part < parts; ++part)
        tasks.push_back(
            {&each, down, matrix.bands * part / parts, matrix.bands * (part + 1) / parts});
    }
  pool_.for_each(tasks.size(), pool_.threads(), [&](std::size_t index) {
    const auto [rows, down, first, last] = tasks[index];
    while (down && rows->gate_up_bands_done.load(std::memory_order_acquire) !=
                       rows->rows[0].weights->gate_up.bands)
      std::this_thread::yield();
    for (auto band = first; band < last; ++band)
      if (down)
        run_down(work, *rows, band);
      else
        run_gate_up(work, *rows, band);
    if (!down)
      rows->gate_up_bands_done.fetch_add(last - first, std::memory_order_release);
  });
  work.chunks.clear();
}

void engine::run_gate_up(const wave& work, const chunk& rows, std::size_t band) const {
  alignas(64) band_values values;
  const auto& weights = *rows.rows[0].weights;
  multiply(kernel_, weights.gate_up, band, work.operand, rows.inputs, values);
  const std::size_t groups = weights.gate.gated ? 1 : band_outputs / group_inputs;
  for (auto at = band * groups; at < std::min((band + 1) * groups, weights.down.groups); ++at) {
    const auto real = std::min(group_inputs, shape_.intermediate - at * group_inputs);
    for (std::size_t row = 0; row < rows.rows.size(); ++row) {
      alignas(64) std::array<float, group_inputs> group;
      kernel_.activate(&values[row * band_outputs + at % groups * group_inputs], weights.gate,
                       group.data());
      std::fill(group.begin() + real, group.end(), 0.0F);
      kernel_.encode(group.data(), 1, work.operand,
                     rows.middles[row] + at * group_bytes(work.operand));
    }
  }
}

void engine::run_down(const wave& work, const chunk& rows, std::size_t band) const {
  alignas(64) band_values values;
  multiply(kernel_, rows.rows[0].weights->down, band, work.operand,
           {rows.middles.data(), rows.middles.size()}, values);
  const auto first = band * band_outputs;
  const auto type = row_type(work.type);
  for (std::size_t row = 0; row < rows.rows.size(); ++row)
    narrow({&values[row * band_outputs], std::min(band_outputs, shape_.hidden - first)}, type,
           rows.rows[row].out + first * size_of(type));
}

} // namespace towpath::detail::experts
