#include <support/checks.hpp>

#include <towpath/core/units.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/experts/host/engine.hpp>
#include <towpath/experts/kernels/backends.hpp>
#include <towpath/experts/numerics.hpp>
#include <towpath/experts/weights/floats.hpp>
#include <towpath/experts/weights/packing.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <iostream>
#include <numeric>
#include <random>

namespace towpath::test {
namespace {

using namespace detail::experts;
using enum weight_format;

/// The kernels that this processor runs. The others are named as skipped.
std::vector<chosen_kernel> runnable_kernels() {
  static const auto found = [] {
    std::vector<chosen_kernel> kernels;
    for (auto& each : kernel_backends()) {
      const auto name = each.name;
      must(backend_registry::global().add(std::move(each)));
      if (const auto kernel = select_kernel(f32, name))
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
    for (std::size_t row = 0; row < shape.intermediate; ++row)
      for (const bool is_up : {false, true})
        (is_up ? up : gate)
            .push_back(fill(packed->gate_up, expert::output_of(row, is_up), shape.hidden, random));
    for (std::size_t row = 0; row < shape.hidden; ++row)
      down.push_back(fill(packed->down, row, shape.intermediate, random));
  }

  /// The last value is the bias.
  static std::vector<float> fill(const packed_matrix& matrix, std::size_t output,
                                 std::size_t inputs, std::mt19937& random) {
    std::normal_distribution<float> normal{0, 1 / std::sqrt(static_cast<float>(inputs))};
    std::vector<float> values(inputs);
    std::ranges::generate(values, [&] { return normal(random); });
    const auto stored = matrix.format == int8 || matrix.format == int4 ? f32 : matrix.format;
    byte_buffer bytes(inputs * sizeof(float));
    narrow(values,
           stored == f16    ? dtype::f16
           : stored == bf16 ? dtype::bf16
                            : dtype::f32,
           bytes.data());
    std::vector<float> factors(matrix.groups);
    std::ranges::generate(factors, [&] { return normal(random) / 100; });
    byte_buffer powers(matrix.groups);
    std::ranges::generate(powers, [&] { return static_cast<std::byte>(120 + random() % 4); });
    // 0x7f is FP8's NaN.
    if (stored == fp8 || stored == mxfp4)
      std::ranges::generate(
          bytes, [&] { return static_cast<std::byte>(random() % 127 | (random() & 128)); });
    const source_row row{stored, inputs, bytes.data(),
                         stored == fp8 ? reinterpret_cast<std::byte*>(factors.data())
                                       : powers.data(),
                         matrix.groups_per_scale};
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

std::vector<float> run(const random_expert& weights, const expert_kernel& kernel, unsigned threads,
                       dtype type, std::span<const std::byte* const> tokens) {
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

double relative_error(const random_expert& weights, const random_tokens& x,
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

expert_shape random_shape(weight_format format, std::mt19937& random) {
  const auto size = [&] {
    const auto any = static_cast<std::uint32_t>(20 + random() % 140);
    return format == mxfp4 ? static_cast<std::uint32_t>(round_up(any, group_inputs)) : any;
  };
  const bool like_gpt_oss = random() % 2 == 0;
  return {size(), size(),           like_gpt_oss ? activation{1.702F, 1.5F, 1} : activation{},
          format, 1 + random() % 4, like_gpt_oss};
}

} // namespace

BOOST_AUTO_TEST_SUITE(kernel_test)

BOOST_AUTO_TEST_CASE(every_kernel_agrees_with_exact_arithmetic_for_any_format_and_size) {
  std::mt19937 random{1};
  for (const auto format : all_weight_formats)
    for (const auto type : {dtype::f32, dtype::f16, dtype::bf16}) {
      const random_expert weights{random_shape(format, random), random};
      const random_tokens x{type == dtype::f16 ? 1 : 2 + random() % 14, weights.shape.hidden, type,
                            random};
      const double allowed = format == int4        ? 0.25
                             : format == int8      ? 0.025
                             : type == dtype::bf16 ? 0.006
                                                   : 2e-6;
      for (const auto& [name, kernel] : runnable_kernels())
        BOOST_TEST_CONTEXT(name << ' ' << to_string(format) << ' ' << to_string(type)) {
          BOOST_TEST(relative_error(weights, x, run(weights, kernel, 2, type, x.rows)) < allowed);
        }
    }
}

BOOST_AUTO_TEST_CASE(the_vector_kernels_quantise_as_the_reference_does) {
  std::mt19937 random{2};
  for (const auto format : {int8, int4}) {
    const random_expert weights{random_shape(format, random), random};
    const random_tokens x{9, weights.shape.hidden, dtype::f32, random};
    const auto usual =
        relative_error(weights, x, run(weights, reference_kernel, 1, x.type, x.rows));
    for (const auto& [name, kernel] : runnable_kernels())
      BOOST_CHECK_CLOSE(relative_error(weights, x, run(weights, kernel, 1, x.type, x.rows)), usual,
                        1);
  }
}

BOOST_AUTO_TEST_CASE(sizes_that_no_tile_divides_work) {
  std::mt19937 random{3};
  for (const auto& [hidden, intermediate] :
       {std::pair{64U, 176U}, {1U, 1U}, {65U, 33U}, {7U, 3U}}) {
    const random_expert weights{{hidden, intermediate, {}, bf16}, random};
    const random_tokens x{7, hidden, dtype::f32, random};
    for (const auto& [name, kernel] : runnable_kernels())
      BOOST_TEST(relative_error(weights, x, run(weights, kernel, 3, x.type, x.rows)) < 2e-6);
  }
}

BOOST_AUTO_TEST_CASE(a_row_depends_neither_on_the_threads_nor_on_its_batch) {
  std::mt19937 random{4};
  for (const auto format : all_weight_formats)
    for (const auto type : {dtype::f32, dtype::bf16}) {
      const random_expert weights{random_shape(format, random), random};
      const auto hidden = weights.shape.hidden;
      const random_tokens x{80, hidden, type, random};
      for (const auto& [name, kernel] : runnable_kernels()) {
        const auto whole = run(weights, kernel, 3, type, x.rows);
        for (std::size_t first = 0, count = 1; count <= 9; first += count++) {
          const auto part = run(weights, kernel, 1, type, std::span{x.rows}.subspan(first, count));
          BOOST_TEST(std::memcmp(part.data(), &whole[first * hidden], part.size() * 4) == 0,
                     name << ' ' << to_string(format) << " in a batch of " << count);
        }
      }
    }
}

BOOST_AUTO_TEST_CASE(the_widest_kernel_that_runs_is_the_default) {
  const auto kernels = runnable_kernels();
  for (const auto format : all_weight_formats)
    BOOST_TEST(must(select_kernel(format, "")).name == kernels.back().name);
}

BOOST_AUTO_TEST_CASE(kernels_that_share_load_give_the_same_bits) {
  std::mt19937 random{6};
  for (const auto format : all_weight_formats)
    for (int round = 0; round < 12; ++round) {
      const auto type = std::array{dtype::f32, dtype::f16, dtype::bf16}[round % 3];
      const random_expert weights{random_shape(format, random), random};
      const random_tokens x{1 + random() % 30, weights.shape.hidden, type, random};
      std::vector<std::pair<std::string, std::vector<float>>> results;
      for (const auto& [name, kernel] : runnable_kernels()) {
        const auto own = fmt::format("{}/{}/{}", name, kernel.version, to_string(format));
        const auto out = run(weights, kernel, 1, type, x.rows);
        for (const auto& [other, expected] : results)
          BOOST_TEST((!covers(compare_numerics(own, other), type) ||
                      std::memcmp(out.data(), expected.data(), out.size() * 4) == 0),
                     own << " and " << other << " for " << to_string(type));
        results.emplace_back(own, out);
      }
    }
  BOOST_CHECK(compare_numerics("avx2/1/int4", "avx512/1/int4") == agreement::all);
  BOOST_CHECK(compare_numerics("avx512/1/bf16", "avx2/1/bf16") == agreement::all_but_bf16);
  for (const auto* other : {"avx512/1/int8", "avx512/2/int4", "reference/1/int4", "torch", ""})
    BOOST_CHECK(compare_numerics("avx2/1/int4", other) == agreement::none);
}

BOOST_AUTO_TEST_CASE(a_nan_stays_in_its_own_row) {
  std::mt19937 random{5};
  for (const auto format : all_weight_formats) {
    const random_expert weights{random_shape(format, random), random};
    random_tokens x{3, weights.shape.hidden, dtype::f32, random};
    x.values[weights.shape.hidden + 5] = NAN;
    narrow(x.values, x.type, x.bytes.data());
    for (const auto& [name, kernel] : runnable_kernels()) {
      const auto out = run(weights, kernel, 1, x.type, x.rows);
      for (std::size_t at = 0; at < out.size(); ++at)
        BOOST_REQUIRE_MESSAGE(std::isnan(out[at]) == (at / weights.shape.hidden == 1),
                              name << ' ' << to_string(format));
    }
  }
}

BOOST_AUTO_TEST_CASE(small_floats_convert_exactly) {
  for (std::uint32_t bits = 0; bits <= UINT16_MAX; ++bits) {
    const auto half = static_cast<std::uint16_t>(bits);
    BOOST_REQUIRE(std::isnan(from_f16(half)) || to_f16(from_f16(half)) == half);
    BOOST_REQUIRE(std::isnan(from_bf16(half)) || to_bf16(from_bf16(half)) == half);
  }
  BOOST_TEST(from_f16(to_f16(1e6F)) == INFINITY);
  BOOST_TEST(from_f16(to_f16(2049)) == 2048);
  BOOST_TEST(from_bf16(to_bf16(259)) == 260);
  BOOST_TEST(from_f8_e4m3(0x7e) == 448);
  BOOST_TEST(from_f8_e4m3(0x81) == -0x1p-9F);
  BOOST_TEST(from_mxfp4(15, 128) == -12);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
