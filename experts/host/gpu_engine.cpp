#include <towpath/experts/host/gpu_engine.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/gpu/range_copy.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/weights/expert_rows.hpp>
#include <towpath/experts/weights/floats.hpp>
#include <towpath/experts/weights/packing.hpp>

#include <algorithm>
#include <array>

namespace towpath::detail::experts {

/// Gate over up, or up alone, and down. Each is row-major, and padded with zeros.
struct gpu_expert {
  std::shared_ptr<gpu::port> way;
  gpu::memory memory;
  std::array<gpu::address, 2> matrices{};
  /// Zero for none.
  std::array<gpu::address, 2> biases{};
};

namespace {

// Up to here, reading the weights again from the cache costs less than a launch for each expert.
constexpr std::size_t max_streamed_rows = 2;
constexpr std::size_t max_wave_bytes = 128 * mib;
constexpr std::size_t alignment = 256;

struct matrix_size {
  std::uint32_t inputs;
  std::uint32_t outputs;
};

std::array<matrix_size, 2> sizes_of(const expert_shape& shape) {
  const auto hidden = static_cast<std::uint32_t>(round_up(shape.hidden, group_inputs));
  const auto middle = static_cast<std::uint32_t>(round_up(shape.intermediate, group_inputs));
  return {{{hidden, shape.gate.gated ? 2 * middle : middle}, {middle, hidden}}};
}

/// Hands out offsets in one buffer.
struct carving {
  std::size_t take(std::size_t bytes) {
    return std::exchange(size, size + round_up(bytes, alignment));
  }

  std::size_t size = 0;
};

/// Some rows of experts that have one activation, with those that are streamed first.
class wave {
public:
  wave(const expert_shape& shape, dtype type, std::span<const row_order> sorted)
      : shape_(shape), sizes_(sizes_of(shape)), type_(type) {
    std::vector<std::span<const row_order>> large;
    while (!sorted.empty()) {
      const auto same = sorted.first(
          std::ranges::upper_bound(sorted, sorted[0].weights, {}, &row_order::weights) -
          sorted.begin());
      if (same.size() > max_streamed_rows)
        large.push_back(same);
      else
        rows_.insert(rows_.end(), same.begin(), same.end());
      sorted = sorted.subspan(same.size());
    }
    ends_.push_back(count());
    for (const auto same : large) {
      rows_.insert(rows_.end(), same.begin(), same.end());
      ends_.push_back(count());
    }
  }

  status run(gpu::lane& mine, std::span<const std::byte* const> tokens) {
    const auto out_bytes = shape_.hidden * size_of(row_type(type_));
    const std::size_t rows = count();
    // What goes up lies at the same offsets in both memories.
    carving device;
    device.take(4 * rows * sizeof(gpu::address));
    const auto in = device.take(rows * sizes_[0].inputs * 2);
    auto pinned = device;
    const auto sent_bytes = pinned.size;
    const auto out = pinned.take(rows * out_bytes);
    const auto middle = device.take(rows * sizes_[1].inputs * 2);
    const auto sums = device.take(rows * std::max(sizes_[0].outputs, sizes_[1].outputs) * 4);
    TOWPATH_TRY(here, mine.staging.of_size(pinned.size));
    TOWPATH_TRY(there, mine.scratch.of_size(device.size));
    describe(here, here + in, tokens);
    const auto queue_all = [&](gpu::stream& queue) -> status {
      const auto results = [&](std::size_t matrix) {
        return gpu::biased_rows{there + sums, table(there, 2 + matrix), sizes_[matrix].outputs};
      };
      TOWPATH_CHECK(queue.copy(there, here, sent_bytes));
      TOWPATH_CHECK(multiply(queue, 0, table(there, 0), there + in, there + sums));
      TOWPATH_CHECK(queue.launch(gpu::activation_job{
          {rows, sizes_[1].inputs}, results(0), there + middle, rows_[0].weights->gate}));
      TOWPATH_CHECK(multiply(queue, 1, table(there, 1), there + middle, there + sums));
      return queue.launch(gpu::rounding_job{
          {rows, shape_.hidden}, results(1), here + out, row_type(type_) == dtype::bf16});
    };
    TOWPATH_CHECK(mine.finish(queue_all(*mine.queue)));
    for (std::size_t at = 0; at < rows; ++at)
      std::memcpy(rows_[at].out, gpu::pointer_to(here + out + at * out_bytes), out_bytes);
    return {};
  }

private:
  std::uint32_t count() const { return static_cast<std::uint32_t>(rows_.size()); }

  /// Each has an address for every row: those of the two matrices, and of their biases.
  gpu::address table(gpu::address first, std::size_t number) const {
    return first + number * count() * sizeof(gpu::address);
  }

  void describe(gpu::address tables, gpu::address in,
                std::span<const std::byte* const> tokens) const {
    std::vector<float> values(type_ == dtype::bf16 ? 0 : shape_.hidden);
    for (std::size_t at = 0; at < count(); ++at) {
      const auto& weights = *rows_[at].weights->on_gpu;
      for (std::size_t number = 0; number < 4; ++number)
        std::memcpy(gpu::pointer_to(table(tables, number) + at * sizeof(gpu::address)),
                    &(number < 2 ? weights.matrices : weights.biases)[number % 2],
                    sizeof(gpu::address));
      auto* row = gpu::pointer_to(in + at * sizes_[0].inputs * 2);
      if (type_ == dtype::bf16) {
        std::memcpy(row, tokens[rows_[at].token], shape_.hidden * 2);
      } else {
        widen(tokens[rows_[at].token], type_, values);
        narrow(values, dtype::bf16, row);
      }
      std::fill(row + shape_.hidden * 2, row + sizes_[0].inputs * 2, std::byte{});
    }
  }

  status multiply(gpu::stream& queue, std::size_t matrix, gpu::address matrices, gpu::address in,
                  gpu::address out) const {
    const auto [inputs, outputs] = sizes_[matrix];
    TOWPATH_CHECK(queue.launch(gpu::streaming_job{matrices, in, out, ends_[0], inputs, outputs}));
    for (std::size_t at = 1; at < ends_.size(); ++at) {
      const std::uint64_t first = ends_[at - 1];
      TOWPATH_CHECK(
          queue.multiply({rows_[first].weights->on_gpu->matrices[matrix], in + first * inputs * 2,
                          out + first * outputs * 4, ends_[at] - ends_[at - 1], inputs, outputs}));
    }
    return {};
  }

  const expert_shape& shape_;
  std::array<matrix_size, 2> sizes_;
  dtype type_;
  std::vector<row_order> rows_;
  /// Of the streamed rows, and then of each other expert's.
  std::vector<std::uint32_t> ends_;
};

} // namespace

result<expert_ptr> move_to_gpu(const expert_shape& shape, const expert& packed) {
  const auto sizes = sizes_of(shape);
  gpu_expert moved;
  carving places;
  for (std::size_t at = 0; at < 2; ++at) {
    moved.matrices[at] = places.take(std::size_t{sizes[at].inputs} * sizes[at].outputs * 2);
    moved.biases[at] = places.take(shape.has_bias ? sizes[at].outputs * sizeof(float) : 0);
  }
  std::vector<std::byte> image(places.size);
  const auto unpack = [&](projection kind, std::size_t own_row, std::size_t row) {
    const auto& [from, output] = place_of(packed, kind, own_row);
    const std::size_t matrix = kind == projection::down ? 1 : 0;
    std::vector<float> values(sizes[matrix].inputs);
    for (std::size_t input = 0; input < values.size(); ++input)
      values[input] = weight_at(from, output, input);
    narrow(values, dtype::bf16, &image[moved.matrices[matrix] + row * values.size() * 2]);
    if (shape.has_bias)
      std::memcpy(&image[moved.biases[matrix] + row * 4], &from.bias[output], sizeof(float));
  };
  for (std::size_t row = 0; row < shape.intermediate; ++row) {
    if (shape.gate.gated)
      unpack(projection::gate, row, row);
    unpack(projection::up, row, row + (shape.gate.gated ? sizes[1].inputs : 0));
  }
  for (std::size_t row = 0; row < shape.hidden; ++row)
    unpack(projection::down, row, row);

  TOWPATH_TRY(way, gpu::open({device_kind::cuda}));
  TOWPATH_TRY(memory, way->hardware().allocate(image.size()));
  const auto from = tensor_view::contiguous(image.data(), dtype::u8, {std::ssize(image)});
  const auto to =
      tensor_view::contiguous(gpu::pointer_to(memory.start), dtype::u8, from.shape, way->id());
  TOWPATH_CHECK(gpu::copy_range(*way, to, from, {0, image.size()}, portable_copy_kernels));
  for (std::size_t at = 0; at < 2; ++at) {
    moved.matrices[at] += memory.start;
    moved.biases[at] = shape.has_bias ? moved.biases[at] + memory.start : 0;
  }
  moved.way = way;
  moved.memory = memory;
  return std::make_shared<const expert>(
      expert{.gate = packed.gate,
             .fingerprint = packed.fingerprint,
             .on_gpu = std::make_shared<gpu_expert>(std::move(moved)),
             .bytes = packed.bytes});
}

status run_on_gpu(const expert_shape& shape, dtype type, std::span<const std::byte* const> tokens,
                  std::vector<row_order> rows) {
  if (rows.empty())
    return {};
  std::ranges::stable_sort(rows, {}, &row_order::weights);
  TOWPATH_TRY(mine, rows[0].weights->on_gpu->way->take_lane());
  const auto row_bytes = 6 * std::size_t{shape.hidden} + 10 * std::size_t{shape.intermediate};
  const auto step = divide_up(max_wave_bytes, row_bytes);
  for (std::span rest{rows}; !rest.empty();) {
    // A launch has one activation, and a model's layers may each have their own clamp.
    const auto how = rest[0].weights->gate;
    const auto others = std::ranges::stable_partition(
        rest, [&how](const row_order& row) { return row.weights->gate == how; });
    const auto same = rest.first(rest.size() - others.size());
    for (std::size_t first = 0; first < same.size(); first += step)
      TOWPATH_CHECK(wave{shape, type, same.subspan(first, std::min(step, same.size() - first))}.run(
          *mine, tokens));
    rest = rest.subspan(same.size());
  }
  return {};
}

} // namespace towpath::detail::experts
