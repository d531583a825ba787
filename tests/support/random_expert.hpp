#pragma once

#include <support/checks.hpp>

#include <towpath/core/units.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/experts/host/engine.hpp>
#include <towpath/experts/kernels/backends.hpp>
#include <towpath/experts/weights/expert_rows.hpp>
#include <towpath/experts/weights/floats.hpp>
#include <towpath/experts/weights/packing.hpp>

#include <algorithm>
#include <iostream>
#include <numeric>
#include <random>

namespace towpath::test {

using namespace detail::experts;

/// The kernels that this processor runs. The others are named as skipped.
inline std::vector<chosen_kernel> runnable_kernels() {
  static const auto found = [] {
    std::vector<chosen_kernel> kernels;
    for (auto& each : kernel_backends()) {
      const auto name = each.name;
      must(backend_registry::global().add(std::move(each)));
      if (const auto kernel = select_kernel(weight_format::f32, name))
        kernels.push_back(*kernel);
      else
        std::cout << "SKIPPED experts/kernel_test on " << name << ": " << kernel.error().message
                  << '\n';
    }
    return kernels;
  }();
  return found;
}

/// A random expert, with its weights as they were before they were packed.
struct random_expert {
  random_expert(const expert_shape& wanted, std::mt19937& random)
      : shape(wanted), packed(must(expert::create(wanted))) {
    if (shape.gate.gated)
      gate = fill(projection::gate, shape.intermediate, shape.hidden, random);
    up = fill(projection::up, shape.intermediate, shape.hidden, random);
    down = fill(projection::down, shape.hidden, shape.intermediate, random);
  }

  /// The last value of each row is its bias.
  std::vector<std::vector<float>> fill(projection kind, std::size_t outputs, std::size_t inputs,
                                       std::mt19937& random) const {
    std::vector<std::uint32_t> order(inputs);
    std::iota(order.begin(), order.end(), 0U);
    std::ranges::shuffle(order, random);
    std::vector<std::vector<float>> rows;
    while (rows.size() < outputs) {
      const auto& [matrix, output] = place_of(*packed, kind, rows.size());
      rows.push_back(fill_row(matrix, output, order, random));
    }
    return rows;
  }

  static std::vector<float> fill_row(const packed_matrix& matrix, std::size_t output,
                                     std::span<const std::uint32_t> order, std::mt19937& random) {
    using enum weight_format;
    const auto stored = matrix.format == int8 || matrix.format == int4 ? f32 : matrix.format;
    std::normal_distribution<float> normal{0, 1 / std::sqrt(static_cast<float>(order.size()))};
    const auto floats = [&](std::size_t count, weight_format format, float factor) {
      std::vector<float> values(count);
      std::ranges::generate(values, [&] { return normal(random) * factor; });
      byte_buffer bytes(count * sizeof(float));
      narrow(values, dtype_of(format), bytes.data());
      widen(bytes.data(), dtype_of(format), values);
      return std::pair{values, bytes};
    };
    const auto fill_bytes = [&](byte_buffer& bytes, unsigned least, unsigned count) {
      std::ranges::generate(bytes,
                            [&] { return static_cast<std::byte>(least + random() % count); });
    };
    auto [values, bytes] = floats(order.size(), std::min(stored, bf16), 1);
    const auto codes = has_codes(stored) ? 1U << facts(stored).bits : 0;
    if (codes != 0)
      fill_bytes(bytes, 0, codes);
    // 0x7f is FP8's NaN.
    if (stored == fp8)
      std::ranges::generate(
          bytes, [&] { return static_cast<std::byte>(random() % 127 | (random() & 128)); });
    byte_buffer inner(2 * matrix.groups);
    const bool has_powers = stored == mxfp4 || stored == gguf_mxfp4;
    fill_bytes(inner, has_powers ? 120 : 0,
               has_powers        ? 4
               : stored == q6_k  ? 256
               : stored == nvfp4 ? 127
                                 : 64);
    const auto scales = floats(matrix.groups, matrix.scale_format,
                               stored == q4     ? 0.2F
                               : stored == q6_k ? 0.001F
                                                : 0.005F)
                            .first;
    auto offsets = floats(matrix.groups, f16, 0.01F).first;
    if (matrix.has_zero_points)
      std::ranges::generate(offsets, [&] { return static_cast<float>(random() % codes); });
    const bool has_offsets = matrix.has_zero_points || stored == q4_k || stored == q5_k;
    const source_row row{stored,
                         order.size(),
                         bytes.data(),
                         scales.data(),
                         has_offsets ? offsets.data() : nullptr,
                         matrix.groups_per_scale,
                         inner.data(),
                         matrix.reordered ? order.data() : nullptr};
    pack_row(matrix, output, row);
    row.widen(values);
    values.push_back(matrix.bias != nullptr ? matrix.bias[output] = normal(random) : 0);
    return values;
  }

  std::vector<double> exact(std::span<const float> x) const {
    const auto dot = [](const std::vector<float>& row, const auto& values) {
      return std::inner_product(values.begin(), values.end(), row.begin(), double{row.back()});
    };
    const std::vector<double> wide(x.begin(), x.end());
    const double limit = shape.gate.limit;
    std::vector<double> middle(shape.intermediate);
    for (std::size_t row = 0; row < middle.size(); ++row) {
      const auto g = std::min(dot(gate[row], wide), limit);
      middle[row] = (std::clamp(dot(up[row], wide), -limit, limit) + shape.gate.up_offset) * g /
                    (1 + std::exp(-shape.gate.alpha * g));
    }
    std::vector<double> out(down.size());
    std::ranges::transform(down, out.begin(), [&](const auto& row) { return dot(row, middle); });
    return out;
  }

  expert_shape shape;
  std::shared_ptr<expert> packed;
  std::vector<std::vector<float>> gate, up, down;
};

struct random_tokens {
  random_tokens(std::size_t count, std::size_t hidden, dtype stored, std::mt19937& random)
      : type(stored), values(count * hidden), bytes(values.size() * size_of(stored)) {
    std::normal_distribution<float> normal;
    std::ranges::generate(values, [&] { return normal(random); });
    narrow(values, type, bytes.data());
    widen(bytes.data(), type, values);
    for (std::size_t token = 0; token < count; ++token)
      rows.push_back(&bytes[token * hidden * size_of(type)]);
  }

  dtype type;
  std::vector<float> values;
  byte_buffer bytes;
  std::vector<const std::byte*> rows;
};

inline std::vector<float> run(const random_expert& weights, const expert_kernel& kernel,
                              unsigned threads, dtype type,
                              std::span<const std::byte* const> tokens) {
  const auto row_bytes = weights.shape.hidden * size_of(row_type(type));
  byte_buffer out(tokens.size() * row_bytes);
  std::vector<row_order> orders;
  orders.reserve(tokens.size());
  for (std::uint32_t token = 0; token < tokens.size(); ++token)
    orders.push_back({weights.packed.get(), token, &out[token * row_bytes]});
  must(engine{weights.shape, kernel, threads}.run(type, tokens, orders));
  std::vector<float> values(tokens.size() * weights.shape.hidden);
  widen(out.data(), row_type(type), values);
  return values;
}

inline double relative_error(const random_expert& weights, const random_tokens& x,
                             const std::vector<float>& found) {
  const auto hidden = weights.shape.hidden;
  double wrong = 0;
  double all = 0;
  for (std::size_t first = 0; first < found.size(); first += hidden) {
    const auto exact = weights.exact(std::span{x.values}.subspan(first, hidden));
    for (std::size_t at = 0; at < hidden; ++at) {
      wrong += std::pow(found[first + at] - exact[at], 2);
      all += std::pow(exact[at], 2);
    }
  }
  return std::sqrt(wrong / all);
}

} // namespace towpath::test
