#include <towpath/experts/weights/packing.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

namespace towpath::detail::experts {
namespace {

std::array<float, group_inputs> inputs_of(const std::byte* row, operand_format format,
                                          std::size_t group) {
  std::array<float, group_inputs> values{};
  if (format == operand_format::f32) {
    std::memcpy(values.data(), row + group * sizeof values, sizeof values);
    return values;
  }
  const auto& packed = reinterpret_cast<const int8_group*>(row)[group];
  std::ranges::transform(packed.values, values.begin(), [&packed](std::int8_t value) {
    return packed.scale * static_cast<float>(value);
  });
  return values;
}

void multiply(const band_job& job) {
  std::fill_n(job.out, job.count * band_outputs, 0.0F);
  std::array<std::array<float, band_outputs>, group_inputs> weights{};
  for (std::size_t group = 0; group < job.matrix->groups; ++group) {
    for (std::size_t input = 0; input < group_inputs; ++input)
      for (std::size_t output = 0; output < band_outputs; ++output)
        weights[input][output] =
            weight_at(*job.matrix, job.band * band_outputs + output, group * group_inputs + input);
    for (std::size_t row = 0; row < job.count; ++row) {
      const auto x = inputs_of(job.rows[row], job.operand, group);
      for (std::size_t input = 0; input < group_inputs; ++input)
        for (std::size_t output = 0; output < band_outputs; ++output)
          job.out[row * band_outputs + output] += x[input] * weights[input][output];
    }
  }
}

void encode(const float* values, std::size_t groups, operand_format format, std::byte* out) {
  if (format == operand_format::f32) {
    std::memcpy(out, values, groups * group_inputs * sizeof(float));
    return;
  }
  for (auto& packed : std::span{reinterpret_cast<int8_group*>(out), groups}) {
    float largest = 0;
    for (const auto value : std::span{values, group_inputs})
      largest = std::isnan(value) ? value : std::max(largest, std::fabs(value));
    packed = {.values = {}, .scale = largest / 127};
    for (std::size_t at = 0; at < group_inputs && std::isfinite(largest) && packed.scale > 1e-36F;
         ++at)
      packed.values[at] = static_cast<std::int8_t>(std::lrint(values[at] * (1 / packed.scale)));
    values += group_inputs;
  }
}

double peak_operations(std::size_t rounds) {
  std::array<float, 32> sums{};
  const volatile float given = 0;
  const float x = given;
  for (std::size_t round = 0; round < rounds; ++round)
    for (auto& sum : sums)
      sum = sum * x + x;
  return 2 * static_cast<double>(rounds * sums.size()) +
         std::accumulate(sums.begin(), sums.end(), 0.0);
}

std::uint32_t read_memory(const std::byte* bytes, std::size_t size) {
  const auto* words = reinterpret_cast<const std::uint32_t*>(bytes);
  const auto count = size / sizeof *words;
  return std::accumulate(words, words + count, 0U, std::bit_xor{});
}

} // namespace

constinit const expert_kernel reference_kernel{
    1, false, multiply, activate_plainly, encode, peak_operations, read_memory};

} // namespace towpath::detail::experts
