#include <support/checks.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/experts/checkpoint/model_config.hpp>
#include <towpath/experts/kernels/backends.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <numbers>
#include <set>

namespace towpath::test {
namespace {

using namespace detail::experts;
using enum nonlinearity;

constexpr auto infinity = std::numeric_limits<float>::infinity();

const std::vector<activation> activations{
    {},
    {1.702F, 7, 1},
    {.limit = 10},
    {.limit = 1.5F, .limit_after = true},
    {.function = gelu_tanh},
    {.function = relu},
    {.function = softcapped_swish, .gate_cap = 4, .up_cap = 25},
    {.gated = false},
    {.gated = false, .function = relu},
    {.gated = false, .function = relu_squared},
};

/// The kernels that this processor runs, the reference last. The others are named as skipped.
std::vector<std::pair<std::string, const expert_kernel*>> runnable_kernels() {
  std::vector<std::pair<std::string, const expert_kernel*>> kernels;
  const auto add = [&](const char* name, const expert_kernel& kernel, bool runs) {
    if (runs)
      kernels.emplace_back(name, &kernel);
    else
      std::cout << "SKIPPED experts/activation_test on " << name << ": the processor lacks it\n";
  };
#if defined(__x86_64__)
  add("avx512", avx512_kernel, __builtin_cpu_supports("avx512bw") != 0);
  add("avx2", avx2_kernel, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));
#endif
  add("reference", reference_kernel, true);
  return kernels;
}

/// As the models' own code has it.
long double exact(const activation& how, long double gate, long double up) {
  const auto function = [&how](long double x) -> long double {
    switch (how.function) {
    case swish:
      return x / (1 + std::exp(-how.alpha * x));
    case gelu_tanh:
      return x / 2 *
             (1 + std::tanh(std::sqrt(2 / std::numbers::pi_v<long double>) *
                            (x + 0.044715L * x * x * x)));
    case relu:
      return std::max(x, 0.0L);
    case relu_squared:
      return x > 0 ? x * x : 0;
    case softcapped_swish:
      return std::tanh(x / how.gate_cap) * how.gate_cap / (1 + std::exp(-x));
    }
    return 0;
  };
  if (!how.gated)
    return function(gate);
  const long double limit = how.limit;
  up = how.function == softcapped_swish ? std::tanh(up / how.up_cap) * how.up_cap
                                        : std::clamp(up, -limit, limit);
  return (up + how.up_offset) *
         (how.limit_after ? std::min(function(gate), limit) : function(std::min(gate, limit)));
}

/// Groups of 32 gates and 32 ups, of both signs and from 2^-20 to 2^12 in size.
std::vector<float> inputs() {
  std::vector<float> values(2 * group_inputs * 512);
  std::uint64_t state = 1;
  for (auto& value : values) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    value = std::ldexp(static_cast<float>(state >> 40U) / 0x1p23F - 1,
                       static_cast<int>(state >> 35U & 31U) - 19);
  }
  return values;
}

std::vector<float> run(const expert_kernel& kernel, const activation& how,
                       const std::vector<float>& values) {
  std::vector<float> out(values.size() / 2);
  for (std::size_t at = 0; at < out.size(); at += group_inputs)
    kernel.activate(&values[2 * at], how, &out[at]);
  return out;
}

std::uint64_t bits_of(const std::vector<float>& values) {
  return checksum_of(std::as_bytes(std::span{values}));
}

std::vector<float> terms_of(std::string_view type, std::string_view more = {}) {
  return must(model_config::parse(fmt::format(
                  R"({{"model_type": "{}", "hidden_size": 8, "intermediate_size": 8, {}
                       "num_experts": 2, "num_hidden_layers": 5}})",
                  type, more)))
      .activation_terms();
}

} // namespace

BOOST_AUTO_TEST_SUITE(activation_test)

BOOST_AUTO_TEST_CASE(every_kernel_agrees_with_exact_arithmetic) {
  const auto values = inputs();
  for (const auto& [name, kernel] : runnable_kernels())
    for (const auto& how : activations) {
      const auto found = run(*kernel, how, values);
      long double worst = 0;
      for (std::size_t at = 0; at < found.size(); ++at) {
        const auto* gate = &values[at / group_inputs * group_inputs + at];
        const auto expected = exact(how, *gate, gate[group_inputs]);
        // Far into the negative tail a result is next to nothing, and counts against its inputs.
        const auto floor = 1e-2L * std::abs(*gate * (how.gated ? gate[group_inputs] : 1));
        const auto size = std::abs(expected) + (*gate < -2 ? floor : 0) + 1e-30L;
        BOOST_REQUIRE(std::isfinite(found[at]));
        worst = std::max(worst, std::abs(found[at] - expected) / size);
      }
      BOOST_TEST_CONTEXT(name << ", activation " << &how - activations.data()) {
        BOOST_TEST(worst < 1e-6L);
      }
    }
}

BOOST_AUTO_TEST_CASE(the_vector_kernels_give_the_same_bits) {
  const auto values = inputs();
  auto kernels = runnable_kernels();
  kernels.pop_back();
  for (const auto& [name, kernel] : kernels) {
    std::vector<float> all;
    for (const auto& how : activations)
      std::ranges::copy(run(*kernel, how, values), std::back_inserter(all));
    // Hosts of any release and processor share calls, so these sums never change. The first two are
    // those of the first release.
    BOOST_TEST_CONTEXT(name) {
      BOOST_TEST(bits_of(run(*kernel, activations[0], values)) == 5010537659197321730U);
      BOOST_TEST(bits_of(run(*kernel, activations[1], values)) == 719838600524602703U);
      BOOST_TEST(bits_of(all) == 818338245377879625U);
    }
  }
}

BOOST_AUTO_TEST_CASE(a_nan_stays_one_and_an_infinity_is_capped) {
  for (const auto& [name, kernel] : runnable_kernels())
    for (const auto& how : activations) {
      std::vector<float> values(2 * group_inputs, 1);
      values[0] = values[group_inputs + 1] = std::numeric_limits<float>::quiet_NaN();
      values[2] = values[group_inputs + 2] = infinity;
      const auto found = run(*kernel, how, values);
      BOOST_TEST_CONTEXT(name << ", activation " << &how - activations.data()) {
        BOOST_TEST(std::isnan(found[0]));
        BOOST_TEST(std::isnan(found[1]) == how.gated);
        if (const auto expected = static_cast<float>(exact(how, infinity, infinity));
            std::isinf(expected))
          BOOST_TEST(std::isinf(found[2]));
        else
          BOOST_CHECK_CLOSE(found[2], expected, 1e-4);
      }
    }
}

BOOST_AUTO_TEST_CASE(the_first_families_keep_their_fingerprints) {
  for (const auto* type :
       {"deepseek_v3", "granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe"})
    BOOST_CHECK((terms_of(type) == std::vector<float>{1, infinity, 0}));
  BOOST_CHECK((terms_of("gpt_oss") == std::vector<float>{1.702F, 7, 1}));
}

BOOST_AUTO_TEST_CASE(each_activation_has_its_own_fingerprint) {
  const std::vector all{
      terms_of("mixtral"),
      terms_of("mixtral", R"("hidden_act": "quick_gelu",)"),
      terms_of("mixtral", R"("hidden_act": "gelu_pytorch_tanh",)"),
      terms_of("mixtral", R"("hidden_act": "relu",)"),
      terms_of("mixtral", R"("hidden_act": "relu2",)"),
      terms_of("nemotron_h", R"("hybrid_override_pattern": "EEEEE",)"),
      terms_of("deepseek_v4"),
      terms_of("deepseek_v4", R"("swiglu_limit": 7,)"),
      terms_of("step3p5", R"("swiglu_limits": [0, 0, 0, 7, 7],)"),
      terms_of("step3p5", R"("swiglu_limits": [0, 0, 0, 7, null],)"),
      terms_of("step3p5", R"("swiglu_limits": [0, 0, 0, 0, 7],)"),
      terms_of("inkling2_text"),
      terms_of("inkling2_text", R"("mlp_gate_softcap": 5,)"),
      terms_of("inkling2_text", R"("mlp_up_softcap": 5,)"),
  };
  BOOST_TEST(std::set(all.begin(), all.end()).size() == all.size());
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
