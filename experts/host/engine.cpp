#include <towpath/experts/host/engine.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/experts/host/gpu_engine.hpp>
#include <towpath/experts/weights/expert_rows.hpp>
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

/// One matrix, and the rows that a task multiplies it by.
class product {
public:
  /// The rows of a matrix that is reordered come as FP32, and are encoded here in its order.
  product(const expert_kernel& kernel, const packed_matrix& matrix, operand_format operand,
          std::span<const std::byte* const> rows)
      : kernel_(kernel), matrix_(matrix), operand_(operand), rows_(rows) {
    if (!matrix.reordered)
      return;
    std::vector<float> values(matrix.groups * group_inputs);
    const auto bytes = row_bytes(values.size(), operand);
    encoded_.resize(rows.size() * bytes);
    for (const auto* row : rows) {
      for (std::size_t at = 0; at < values.size(); ++at)
        values[at] = reinterpret_cast<const float*>(row)[matrix.order[at]];
      auto* encoded = &encoded_[reordered_.size() * bytes];
      kernel.encode(values.data(), matrix.groups, operand, encoded);
      reordered_.push_back(encoded);
    }
    rows_ = reordered_;
  }

  void multiply(std::size_t band, band_values& out) const {
    kernel_.multiply({&matrix_, band, operand_, rows_.data(), rows_.size(), out.data()});
    for (std::size_t at = 0; matrix_.bias != nullptr && at < rows_.size() * band_outputs; ++at)
      out[at] += matrix_.bias[band * band_outputs + at % band_outputs];
  }

private:
  const expert_kernel& kernel_;
  const packed_matrix& matrix_;
  operand_format operand_;
  std::span<const std::byte* const> rows_;
  byte_buffer encoded_;
  std::vector<const std::byte*> reordered_;
};

} // namespace

/// Some rows of one expert.
struct engine::chunk {
  std::span<const row_order> rows;
  std::vector<const std::byte*> gate_inputs;
  std::vector<const std::byte*> up_inputs;
  std::vector<std::byte*> middles;
  std::atomic<std::size_t> middle_bands_done{0};

  const expert& weights() const { return *rows[0].weights; }
};

struct engine::wave {
  dtype type;
  std::deque<chunk> chunks;
};

operand_format engine::operand_for(const packed_matrix& matrix, dtype type) const {
  using enum weight_format;
  // Whoever sends FP32 activations wants no rounding, unless they asked the host to quantise.
  if (matrix.format == int8 || matrix.format == int4 || (matrix.format >= q8 && type != dtype::f32))
    return operand_format::int8;
  return kernel_.has_bf16_products && !shape_.mixed && matrix.format == bf16 && type == dtype::bf16
             ? operand_format::bf16
             : operand_format::f32;
}

operand_format engine::stored_operand_for(const packed_matrix& matrix, dtype type) const {
  return matrix.reordered ? operand_format::f32 : operand_for(matrix, type);
}

status engine::run(dtype type, std::span<const std::byte* const> tokens,
                   std::vector<row_order> rows) {
  if (kernel_.on_gpu)
    return run_on_gpu(shape_, type, tokens, std::move(rows));
  if (rows.empty())
    return {};
  std::ranges::stable_sort(rows, {}, &row_order::weights);
  std::array<bool, operand_formats> is_used{};
  std::size_t middle_bytes = 0;
  for (const auto& row : rows) {
    const auto& weights = *row.weights;
    is_used[static_cast<int>(stored_operand_for(weights.up_proj, type))] = true;
    is_used[static_cast<int>(stored_operand_for(weights.gate_proj, type))] |= weights.gate.gated;
    middle_bytes = std::max(
        middle_bytes, row_bytes(shape_.intermediate, stored_operand_for(weights.down_proj, type)));
  }
  for (std::size_t at = 0; at < is_used.size(); ++at)
    if (is_used[at])
      TOWPATH_CHECK(encode_tokens(type, static_cast<operand_format>(at), tokens));
  const auto wave_rows =
      std::min(rows.size(), std::max(max_middle_bytes / middle_bytes, max_chunk_rows));
  TOWPATH_CHECK(ensure(middles_, wave_rows * middle_bytes));

  const auto input = [&](const packed_matrix& matrix, std::size_t token) {
    const auto operand = stored_operand_for(matrix, type);
    return inputs_[static_cast<int>(operand)].data() + token * row_bytes(shape_.hidden, operand);
  };
  wave work{type};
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
      if (row.weights->gate.gated)
        next.gate_inputs.push_back(input(row.weights->gate_proj, row.token));
      next.up_inputs.push_back(input(row.weights->up_proj, row.token));
      next.middles.push_back(middles_.data() + used++ * middle_bytes);
    }
    rest = rest.subspan(count);
  }
  run_wave(work);
  return {};
}

status engine::encode_tokens(dtype type, operand_format operand,
                             std::span<const std::byte* const> tokens) {
  auto& inputs = inputs_[static_cast<int>(operand)];
  const auto bytes = row_bytes(shape_.hidden, operand);
  TOWPATH_CHECK(ensure(inputs, tokens.size() * bytes));
  pool_.for_each(divide_up(tokens.size(), tokens_per_task), pool_.threads(), [&](std::size_t task) {
    std::vector<float> values(round_up(shape_.hidden, group_inputs));
    for (auto at = task * tokens_per_task;
         at < std::min(tokens.size(), (task + 1) * tokens_per_task); ++at) {
      widen(tokens[at], type, std::span{values}.first(shape_.hidden));
      kernel_.encode(values.data(), values.size() / group_inputs, operand,
                     inputs.data() + at * bytes);
    }
  });
  return {};
}

/// Tasks begin in order, so one that needs a chunk's middle rows waits only for tasks under way.
void engine::run_wave(wave& work) {
  struct task {
    chunk* rows;
    bool down;
    std::size_t first_band;
    std::size_t last_band;
  };
  std::size_t wave_bytes = 0;
  for (const auto& each : work.chunks)
    wave_bytes += each.weights().bytes;
  const auto task_bytes = std::max(wave_bytes / pool_.threads() / tasks_per_thread, min_task_bytes);
  std::vector<task> tasks;
  for (const bool down : {false, true})
    for (auto& each : work.chunks) {
      const auto& weights = each.weights();
      const auto& matrix = down ? weights.down_proj : weights.up_proj;
      const auto bytes = data_bytes(matrix) + (down ? 0 : data_bytes(weights.gate_proj));
      const bool is_last = down && &each == &work.chunks.back();
      const auto parts = std::min(matrix.bands, divide_up(bytes, task_bytes) * (is_last ? 8 : 1));
      for (std::size_t part = 0; part < parts; ++part)
        tasks.push_back(
            {&each, down, matrix.bands * part / parts, matrix.bands * (part + 1) / parts});
    }
  pool_.for_each(tasks.size(), pool_.threads(), [&](std::size_t index) {
    const auto [rows, down, first, last] = tasks[index];
    if (!down) {
      run_middle(work.type, *rows, first, last);
      rows->middle_bands_done.fetch_add(last - first, std::memory_order_release);
      return;
    }
    while (rows->middle_bands_done.load(std::memory_order_acquire) != rows->weights().up_proj.bands)
      std::this_thread::yield();
    run_down(work.type, *rows, first, last);
  });
  work.chunks.clear();
}

void engine::run_middle(dtype type, const chunk& rows, std::size_t first_band,
                        std::size_t last_band) const {
  const auto& weights = rows.weights();
  const bool gated = weights.gate.gated;
  const product gate{kernel_, weights.gate_proj, operand_for(weights.gate_proj, type),
                     rows.gate_inputs};
  const product up{kernel_, weights.up_proj, operand_for(weights.up_proj, type), rows.up_inputs};
  const auto operand = stored_operand_for(weights.down_proj, type);
  for (auto band = first_band; band < last_band; ++band) {
    alignas(64) band_values gates;
    alignas(64) band_values ups;
    const bool is_shared = is_shared_band(weights, band);
    if (gated && !is_shared)
      gate.multiply(band, gates);
    up.multiply(band, ups);
    const auto real = std::min(band_outputs, shape_.intermediate - band * band_outputs);
    for (std::size_t row = 0; row < rows.rows.size(); ++row) {
      alignas(64) std::array<float, band_outputs> middle;
      for (std::size_t at = 0; at < real; at += group_inputs) {
        alignas(64) std::array<float, 2 * group_inputs> both;
        std::copy_n(&(gated && !is_shared ? gates : ups)[row * band_outputs + at], group_inputs,
                    both.begin());
        std::copy_n(&ups[row * band_outputs + (is_shared ? group_inputs : at)], group_inputs,
                    both.begin() + group_inputs);
        kernel_.activate(both.data(), weights.gate, &middle[at]);
      }
      std::fill(middle.begin() + real, middle.end(), 0.0F);
      kernel_.encode(middle.data(), divide_up(real, group_inputs), operand,
                     rows.middles[row] + band * band_outputs / group_inputs * group_bytes(operand));
    }
  }
}

void engine::run_down(dtype type, const chunk& rows, std::size_t first_band,
                      std::size_t last_band) const {
  const auto& matrix = rows.weights().down_proj;
  const product down{
      kernel_, matrix, operand_for(matrix, type), {rows.middles.data(), rows.middles.size()}};
  const auto out_type = row_type(type);
  for (auto band = first_band; band < last_band; ++band) {
    alignas(64) band_values values;
    down.multiply(band, values);
    const auto first = band * band_outputs;
    for (std::size_t row = 0; row < rows.rows.size(); ++row)
      narrow({&values[row * band_outputs], std::min(band_outputs, shape_.hidden - first)}, out_type,
             rows.rows[row].out + first * size_of(out_type));
  }
}

} // namespace towpath::detail::experts
