#include <support/random_expert.hpp>

#include <towpath/experts/numerics.hpp>

#include <fmt/core.h>

namespace towpath::test {
namespace {

using enum weight_format;

matrix_format random_format(weight_format format, std::mt19937& random) {
  const bool has_integers = format == q4 || format == q8;
  return {format, 1 + random() % 4, std::array{f32, f16, bf16}[random() % 3],
          has_integers && random() % 2 == 0, has_integers && random() % 2 == 0};
}

expert_shape random_shape(weight_format format, std::mt19937& random) {
  const auto size = [&] { return static_cast<std::uint32_t>(20 + random() % 140); };
  const bool like_gpt_oss = random() % 2 == 0;
  return {
      size(),
      size(),
      like_gpt_oss ? activation{1.702F, 1.5F, 1} : activation{},
      {random_format(format, random), random_format(format, random), random_format(format, random)},
      like_gpt_oss};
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
      const double allowed = format == int4                       ? 0.25
                             : format == int8                     ? 0.025
                             : format >= q8 && type != dtype::f32 ? 0.025
                             : type == dtype::bf16                ? 0.006
                                                                  : 2e-6;
      for (const auto& [name, kernel] : runnable_kernels())
        BOOST_TEST_CONTEXT(name << ' ' << to_string(format) << ' ' << to_string(type)) {
          BOOST_TEST(relative_error(weights, x, run(weights, kernel, 2, type, x.rows)) < allowed);
        }
    }
}

BOOST_AUTO_TEST_CASE(the_vector_kernels_quantise_as_the_reference_does) {
  std::mt19937 random{2};
  for (const auto format : std::span{all_weight_formats}.subspan(static_cast<int>(int8))) {
    const random_expert weights{random_shape(format, random), random};
    const random_tokens x{9, weights.shape.hidden, dtype::f16, random};
    const auto usual =
        relative_error(weights, x, run(weights, reference_kernel, 1, x.type, x.rows));
    for (const auto& [name, kernel] : runnable_kernels())
      BOOST_CHECK_CLOSE(relative_error(weights, x, run(weights, kernel, 1, x.type, x.rows)), usual,
                        1);
  }
}

BOOST_AUTO_TEST_CASE(each_matrix_may_have_a_format_of_its_own) {
  std::mt19937 random{7};
  for (int round = 0; round < 30; ++round) {
    auto shape = random_shape(f32, random);
    shape.mixed = true;
    for (auto& matrix : shape.formats)
      do
        matrix = random_format(all_weight_formats.at(random() % all_weight_formats.size()), random);
      while (matrix.format == int8 || matrix.format == int4);
    const random_expert weights{shape, random};
    const random_tokens x{1 + random() % 14, shape.hidden,
                          round % 2 == 0 ? dtype::f32 : dtype::bf16, random};
    for (const auto& [name, kernel] : runnable_kernels())
      BOOST_TEST(relative_error(weights, x, run(weights, kernel, 2, x.type, x.rows)) <
                     (x.type == dtype::f32 ? 2e-6 : 0.025),
                 name << " in round " << round);
  }
}

BOOST_AUTO_TEST_CASE(sizes_that_no_tile_divides_work) {
  std::mt19937 random{3};
  for (const auto& [hidden, intermediate] :
       {std::pair{64U, 176U}, {1U, 1U}, {65U, 33U}, {64U, 96U}, {7U, 3U}}) {
    const random_expert weights{{hidden, intermediate, {}, {{{bf16}, {bf16}, {bf16}}}}, random};
    const random_tokens x{7, hidden, dtype::f32, random};
    for (const auto& [name, kernel] : runnable_kernels())
      BOOST_TEST(relative_error(weights, x, run(weights, kernel, 3, x.type, x.rows)) < 2e-6);
  }
}

BOOST_AUTO_TEST_CASE(sizes_that_are_multiples_of_32_need_no_padding_for_the_gate) {
  for (const std::uint32_t intermediate : {32, 64, 96}) {
    const expert_shape shape{64, intermediate, {}, {{{bf16}, {bf16}, {bf16}}}};
    BOOST_TEST(shape.bytes() == 3 * 64 * intermediate * 2);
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
  BOOST_TEST(from_fp4(15) == -6);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
