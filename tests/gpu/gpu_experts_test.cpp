#include <support/gpus.hpp>
#include <support/temporary_folder.hpp>

#include <towpath/client/backends.hpp>
#include <towpath/client/experts.hpp>
#include <towpath/experts/host/gpu_engine.hpp>
#include <towpath/experts/host/loader.hpp>
#include <towpath/experts/weights/expert_rows.hpp>
#include <towpath/experts/weights/packing.hpp>
#include <towpath/testing/random_batch.hpp>
#include <towpath/testing/random_checkpoint.hpp>

#include <algorithm>

namespace towpath::test {
namespace {

constexpr detail::experts::random_model small{
    .layers = 2, .experts = 6, .hidden = 300, .intermediate = 41};

double relative_error(const byte_buffer& got, const byte_buffer& expected, dtype type) {
  std::vector<float> left(got.size() / size_of(type));
  std::vector<float> right(left.size());
  detail::experts::widen(got.data(), type, left);
  detail::experts::widen(expected.data(), type, right);
  double difference = 0;
  double size = 0;
  for (std::size_t at = 0; at < left.size(); ++at) {
    difference += std::pow(left[at] - right[at], 2);
    size += std::pow(right[at], 2);
  }
  return std::sqrt(difference / size);
}

struct gpu_host : with_gpu {
  gpu_host() {
    backends();
    must(save_checkpoint(random_checkpoint(small), folder.path()));
  }

  result<experts> embed(const std::string& kernel, const std::string& quantize = {}) const {
    return experts::embed(
        {.memory = 1 << 20,
         .experts = {.checkpoint = folder.path(), .quantize = quantize, .kernel = kernel}});
  }

  static status forward(experts& router, const detail::experts::token_batch& call,
                        duration timeout = 30s) {
    return router.forward(call.layer, call.x, call.expert_ids, call.weights, call.out, {timeout});
  }

  detail::experts::random_batch batch(std::int64_t tokens, dtype type) const {
    return {identity, tokens, 3, type, static_cast<std::uint64_t>(tokens)};
  }

  temporary_folder folder;
  detail::experts::model_identity identity{
      .hidden = small.hidden, .experts_per_layer = small.experts, .layers = {0, 1}};
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(gpu_experts_test, gpu_host)

BOOST_AUTO_TEST_CASE(the_cuda_kernel_agrees_with_the_reference) {
  auto reference = must(embed("reference"));
  auto cuda = must(embed("cuda"));
  BOOST_TEST(cuda.hosts()[0].numerics == "cuda/1/bf16");
  for (const auto type : {dtype::bf16, dtype::f32, dtype::f16})
    for (const std::int64_t tokens : {1, 5, 40}) {
      const auto expected = batch(tokens, type);
      const auto got = batch(tokens, type);
      must(forward(reference, expected.views));
      const auto products = gpus ? gpus->count().products : 0;
      must(forward(cuda, got.views));
      BOOST_TEST(relative_error(got.out, expected.out, type) < 0.01);
      BOOST_CHECK(!gpus || (gpus->count().products == products) == (tokens == 1));
    }
}

BOOST_AUTO_TEST_CASE(biases_and_each_experts_own_activation_are_applied) {
  using namespace detail::experts;
  using enum nonlinearity;
  std::mt19937 random{3};
  const auto noise = [&random](std::size_t count) {
    std::vector<float> values(count);
    std::ranges::generate(values, [&] { return static_cast<float>(random() % 64) / 64 - 0.5F; });
    byte_buffer narrowed(2 * count);
    narrow(values, dtype::bf16, narrowed.data());
    return narrowed;
  };
  const auto random_expert = [&](const expert_shape& shape) {
    const auto weights = must(expert::create(shape));
    const auto fill = [&](projection kind, std::size_t row, std::size_t inputs) {
      const auto& [matrix, output] = place_of(*weights, kind, row);
      pack_row(matrix, output, {matrix.format, inputs, noise(inputs).data()});
      widen(noise(1).data(), dtype::bf16, {&matrix.bias[output], 1});
    };
    for (std::size_t row = 0; row < shape.intermediate; ++row) {
      if (shape.gate.gated)
        fill(projection::gate, row, shape.hidden);
      fill(projection::up, row, shape.hidden);
    }
    for (std::size_t row = 0; row < shape.hidden; ++row)
      fill(projection::down, row, shape.intermediate);
    return weights;
  };
  // The experts of one list are computed in one call.
  const std::vector<std::vector<activation>> models{
      {{1.702F, 0.5F, 1},
       {.limit = 0.2F, .limit_after = true},
       {.function = gelu_tanh},
       {.function = softcapped_swish, .gate_cap = 0.4F, .up_cap = 0.7F}},
      {{.gated = false, .function = relu}, {.gated = false, .function = relu_squared}}};
  for (const auto& gates : models) {
    constexpr matrix_format bf16{weight_format::bf16};
    expert_shape shape{40, 33, gates[0], {bf16, bf16, bf16}, true};
    const auto token = noise(shape.hidden);
    const std::array tokens{token.data()};
    std::vector expected(gates.size(), byte_buffer(token.size()));
    auto got = expected;
    std::vector<expert_ptr> moved;
    std::vector<row_order> rows;
    for (std::size_t at = 0; at < gates.size(); ++at) {
      shape.gate = gates[at];
      const auto weights = random_expert(shape);
      must(engine{shape, reference_kernel, 1}.run(dtype::bf16, tokens,
                                                  {{weights.get(), 0, expected[at].data()}}));
      moved.push_back(must(move_to_gpu(shape, *weights)));
      rows.push_back({moved.back().get(), 0, got[at].data()});
    }
    must(run_on_gpu(shape, dtype::bf16, tokens, rows));
    for (std::size_t at = 0; at < gates.size(); ++at)
      BOOST_TEST(relative_error(got[at], expected[at], dtype::bf16) < 0.01);
  }
}

BOOST_AUTO_TEST_CASE(a_batch_on_a_gpu_gets_the_bits_of_one_on_the_cpu) {
  auto router = must(embed(""));
  for (const auto type : {dtype::bf16, dtype::f32, dtype::f16})
    for (const std::int64_t tokens : {0, 1, 37}) {
      auto expected = batch(tokens, type);
      auto got = batch(tokens, type);
      for (auto* each : {&expected, &got}) {
        each->views.out.strides = {1, tokens};
        for (std::size_t slot = 1; slot < each->ids.size(); slot += 5) {
          each->ids[slot] = -1;
          each->weights[slot] = std::numeric_limits<float>::quiet_NaN();
        }
      }
      const gpu_mirror x{*way, got.x};
      const gpu_mirror ids{*way, got.ids};
      const gpu_mirror out{*way, got.out};
      const auto& views = got.views;
      must(forward(router, expected.views));
      must(forward(router, {views.layer, x.of(views.x), ids.of(views.expert_ids), views.weights,
                            out.of(views.out)}));
      out.fetch();
      BOOST_CHECK(got.out == expected.out);
    }
}

BOOST_AUTO_TEST_CASE(a_batch_whose_stream_is_stuck_ends_at_its_deadline, TOWPATH_ON_THE_DOUBLE) {
  auto router = must(embed(""));
  auto given = batch(2, dtype::bf16);
  const gpu_mirror x{*way, given.x};
  const auto callers = must(way->hardware().make_stream());
  gpus->hold(callers->handle(), true);
  x.update_on(*callers);
  given.views.x = x.of(given.views.x);
  given.views.x.stream = callers->handle();
  BOOST_CHECK(fails(forward(router, given.views, 20ms), errc::timeout, "stream"));
}

BOOST_AUTO_TEST_CASE(the_kernel_is_refused_with_the_reason, TOWPATH_ON_THE_DOUBLE) {
  BOOST_CHECK(fails(embed("cuda", "int4"), errc::no_capable_backend, "int4"));
  gpus->set({.compute_capability = 75});
  BOOST_CHECK(
      fails(embed("cuda"), errc::no_capable_backend, "needs compute capability 8.0, found 7.5"));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
