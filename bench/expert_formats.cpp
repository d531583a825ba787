// Usage: expert_formats [KERNEL [FORMAT...]]
// Times one layer of Qwen3-30B-A3B's shape in each format, beside a read of its weights. Its
// activations are bfloat16, or FP32 for a format whose name is followed by "/exact".

#include <towpath/core/fail.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/experts/kernels/backends.hpp>
#include <towpath/experts/router/local_forward.hpp>
#include <towpath/experts/weights/packing.hpp>
#include <towpath/testing/random_batch.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <set>

namespace towpath::detail::experts {
namespace {

using enum weight_format;

constexpr std::uint32_t hidden = 2048;
constexpr std::uint32_t intermediate = 768;
constexpr std::uint32_t expert_count = 128;
constexpr std::int64_t top_k = 8;
constexpr std::size_t trials = 7;

/// With the scales that its usual checkpoints have.
matrix_format as_published(weight_format format) {
  const bool is_k = format == q4_k || format == q5_k || format == q6_k;
  if (format == nvfp4)
    return {format, max_width / group_inputs};
  return format == fp8  ? matrix_format{format, 4}
         : format == q4 ? matrix_format{format, 4, f16, true}
                        : matrix_format{format, is_k ? 8U : 1U, f16};
}

/// Speed does not depend on the weights, unless they are subnormal, so all rows are the same.
result<expert_map> make_experts(const expert_shape& shape) {
  const auto format = shape.formats[0].format;
  const auto stored = format == int8 || format == int4 ? f32 : format;
  const byte_buffer values(hidden * sizeof(float), stored < mxfp4 ? std::byte{0x2c} : std::byte{9});
  const byte_buffer inner(
      hidden,
      std::byte{stored == mxfp4 || stored == gguf_mxfp4 ? std::uint8_t{120} : std::uint8_t{40}});
  const std::vector<float> scales(hidden, 1e-3F);
  TOWPATH_TRY(first, expert::create(shape));
  for (const auto* matrix : {&first->gate_proj, &first->up_proj, &first->down_proj})
    for (std::size_t output = 0; output < matrix->bands * band_outputs; ++output)
      pack_row(*matrix, output,
               {stored, matrix->groups * group_inputs, values.data(), scales.data(), scales.data(),
                matrix->groups_per_scale, inner.data()});
  // As in a host, all are mapped before any is filled.
  expert_map all;
  for (std::uint32_t index = 0; index < expert_count; ++index) {
    TOWPATH_TRY(blank, expert::create(shape));
    all[{0, index}] = blank;
  }
  for (const auto& [id, copy] : all)
    std::memcpy(copy->memory.data(), first->memory.data(), first->bytes);
  return all;
}

template <class Work>
double seconds_of(Work work) {
  const auto start = steady_clock::now();
  work();
  return std::chrono::duration<double>(steady_clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

status measure(const expert_kernel& kernel, weight_format format, dtype type) {
  const auto kept = as_published(format);
  const expert_shape shape{hidden, intermediate, {}, {kept, kept, kept}};
  TOWPATH_TRY(weights, make_experts(shape));
  engine cores{shape, kernel, usable_cores()};
  thread_pool others{usable_cores()};
  const auto seconds_to_read_one = [&] {
    return seconds_of([&] {
             others.for_each(expert_count, others.threads(), [&](std::size_t index) {
               kernel.read_memory(weights.at({0, static_cast<std::uint32_t>(index)})->memory.data(),
                                  shape.bytes());
             });
           }) /
           expert_count;
  };
  fmt::print("| `{}`{} |", to_string(format), type == dtype::f32 ? ", FP32 activations" : "");
  byte_buffer scratch;
  status outcome;
  std::uint64_t seed = 0;
  for (const std::int64_t tokens : {1, 8, 32, 512}) {
    std::vector<double> times;
    std::vector<double> ratios;
    while (outcome && times.size() < trials) {
      const auto calls = std::max<std::int64_t>(32 / tokens, 1);
      double seconds = 0;
      double experts_read = 0;
      for (std::int64_t call = 0; call < calls; ++call) {
        const random_batch batch{{"", 0, hidden, expert_count, {0}}, tokens, top_k, type, ++seed};
        experts_read += static_cast<double>(std::set(batch.ids.begin(), batch.ids.end()).size());
        seconds +=
            seconds_of([&] { outcome = forward_locally(cores, weights, batch.views, scratch); });
      }
      times.push_back(seconds / static_cast<double>(calls));
      ratios.push_back(experts_read * seconds_to_read_one() / seconds);
    }
    TOWPATH_CHECK(outcome);
    // With so many tokens, memory is no limit.
    fmt::print(" {:.3g} ms{} |", 1e3 * median(times),
               tokens < 512 ? fmt::format(", {:.2f}", median(ratios)) : "");
  }
  fmt::print("\n");
  return {};
}

status measure_all(const std::string& kernel_name, const std::vector<std::string>& chosen) {
  for (auto& each : kernel_backends())
    TOWPATH_CHECK(backend_registry::global().add(std::move(each)));
  TOWPATH_TRY(kernel, select_kernel(f32, kernel_name));
  fmt::print("| {} | 1 token | 8 tokens | 32 tokens | 512 tokens |\n", kernel.name);
  for (const auto type : {dtype::bf16, dtype::f32})
    for (const auto format : all_weight_formats) {
      const auto name = fmt::format("{}{}", to_string(format), type == dtype::f32 ? "/exact" : "");
      if (chosen.empty() ? type == dtype::bf16 || format == q4_k
                         : std::ranges::count(chosen, name) != 0)
        TOWPATH_CHECK(measure(kernel.functions, format, type));
    }
  return {};
}

} // namespace
} // namespace towpath::detail::experts

int main(int argc, char** argv) try {
  const auto outcome = towpath::detail::experts::measure_all(
      argc > 1 ? argv[1] : "", {argv + std::min(argc, 2), argv + argc});
  if (!outcome)
    fmt::print(stderr, "error: {}\n", outcome.error().message);
  return outcome ? 0 : 1;
} catch (const std::exception& problem) {
  std::fputs(problem.what(), stderr);
  return 1;
}
