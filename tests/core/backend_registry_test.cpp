#include <support/checks.hpp>

#include <towpath/core/backend_registry.hpp>
#include <towpath/core/strided_copy.hpp>

#include <atomic>

namespace towpath::test {
namespace {

backend kernel(std::string name, int priority, backend_constraints needs = {}) {
  return {.kind = "kernel",
          .name = std::move(name),
          .priority = priority,
          .operations = {{"gemm", std::move(needs)}}};
}

backend_call gemm(dtype type = dtype::f32, std::vector<std::int64_t> shape = {8, 64},
                  device_id device = {}) {
  return {
      "kernel", "gemm", {{"x", tensor_view::contiguous(nullptr, type, std::move(shape), device)}}};
}

struct two_kernels {
  two_kernels() {
    must(registry.add(kernel("plain", 0, {.tensors = {{"x", {.devices = {device_kind::cpu}}}}})));
    must(registry.add(kernel(
        "fast", 10,
        {.tensors = {
             {"x",
              {.dtypes = {dtype::f32, dtype::bf16},
               .rank = 2,
               .dimensions = {{.axis = -1, .multiple_of = 32, .least = 32, .most = 4096}}}}}})));
  }

  std::string chosen(const backend_call& call = gemm()) const {
    return must(registry.select(call))->name;
  }

  backend_registry registry;
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(backend_registry_test, two_kernels)

BOOST_AUTO_TEST_CASE(the_highest_priority_that_fits_is_chosen) {
  BOOST_CHECK_EQUAL(chosen(), "fast");
  BOOST_CHECK_EQUAL(chosen(gemm(dtype::f16)), "plain");
  must(registry.set_priority("kernel", {"plain"}));
  BOOST_CHECK_EQUAL(chosen(), "plain");
  BOOST_CHECK(fails(registry.set_priority("kernel", {"typo", "fast"}), errc::not_found));
  BOOST_CHECK_EQUAL(chosen(), "plain");
}

BOOST_AUTO_TEST_CASE(each_constraint_gives_its_reason) {
  const auto refused = [this](const backend_call& call, const char* why) {
    return fails(registry.validate("fast", call), errc::no_capable_backend, why);
  };
  BOOST_CHECK(registry.validate("fast", gemm()));
  BOOST_CHECK(refused(gemm(dtype::i8), "x is int8, not float32 or bfloat16"));
  BOOST_CHECK(refused(gemm(dtype::f32, {64}), "has 1 dimensions, not 2"));
  BOOST_CHECK(refused(gemm(dtype::f32, {8, 176}), "not a multiple of 32"));
  BOOST_CHECK(refused(gemm(dtype::f32, {8, 0}), "less than 32"));
  BOOST_CHECK(refused(gemm(dtype::f32, {8, 8192}), "more than 4096"));
  auto call = gemm();
  call.capabilities = {"fused"};
  BOOST_CHECK(refused(call, "lacks the capability \"fused\""));
  BOOST_CHECK_EQUAL(*must(registry.constraints("kernel", "fast", "gemm")).tensors.at("x").rank, 2U);
}

BOOST_AUTO_TEST_CASE(hardware_and_custom_rules_are_constraints) {
  must(registry.add(kernel("gpu", 30, {.least_compute_capability = 90})));
  must(registry.add(kernel("vnni", 1, {.cpu_features = {cpu_feature::avx512_vnni}})));
  // The rule calls the registry, which must not deadlock.
  must(registry.add(kernel("picky", 20, {.rule = [this](const backend_call&) {
                             return std::optional{std::to_string(registry.list().size()) +
                                                  " is too many"};
                           }})));
  auto call = gemm();
  call.compute_capability = 86;
  BOOST_CHECK(fails(registry.validate("gpu", call), errc::no_capable_backend,
                    "needs compute capability 9.0, found 8.6"));
  BOOST_CHECK(fails(registry.validate("picky", call), errc::no_capable_backend, "5 is too many"));
  BOOST_CHECK_EQUAL(bool{registry.validate("vnni", call)}, cpu_has(cpu_feature::avx512_vnni));
  call.compute_capability = 90;
  BOOST_CHECK_EQUAL(chosen(call), "gpu");
}

BOOST_AUTO_TEST_CASE(the_three_errors_are_distinct) {
  BOOST_CHECK(fails(registry.validate("typo", gemm()), errc::not_found, "known: fast, plain"));
  BOOST_CHECK(fails(registry.select({"teleport", "gemm"}), errc::not_found));
  BOOST_CHECK(fails(registry.select({"kernel", "fft"}), errc::not_implemented));
  BOOST_CHECK(fails(registry.constraints("kernel", "fast", "fft"), errc::not_implemented));
  BOOST_CHECK(fails(registry.select(gemm(dtype::i8, {8, 64}, {device_kind::cuda})),
                    errc::no_capable_backend,
                    "fast: x is int8, not float32 or bfloat16; plain: x is cuda, not cpu"));
}

BOOST_AUTO_TEST_CASE(disabled_and_unavailable_backends_are_listed_with_reasons) {
  must(registry.set_enabled("kernel", "fast", false));
  BOOST_CHECK_EQUAL(chosen(), "plain");
  must(registry.set_unavailable("kernel", "plain", "no driver"));
  const auto rows = registry.list();
  BOOST_CHECK(!rows.at(0).available && rows.at(0).reason == "disabled");
  BOOST_CHECK(!rows.at(1).available && rows.at(1).reason == "no driver");
  BOOST_CHECK(fails(registry.select(gemm()), errc::no_capable_backend, "plain: no driver"));
  must(registry.set_enabled("kernel", "fast", true));
  BOOST_CHECK_EQUAL(chosen(), "fast");
}

BOOST_AUTO_TEST_CASE(registering_again_replaces) {
  const auto in_use = must(registry.select(gemm()));
  must(registry.add(kernel("fast", -1)));
  BOOST_CHECK_EQUAL(registry.list().size(), 2U);
  BOOST_CHECK_EQUAL(chosen(), "plain");
  BOOST_CHECK_EQUAL(in_use->priority, 10);
}

BOOST_AUTO_TEST_CASE(overrides_nest_stay_on_their_thread_and_never_fall_back) {
  const scoped_backend outer{"kernel", "plain"};
  {
    const scoped_backend inner{"kernel", "fast"};
    BOOST_CHECK_EQUAL(chosen(), "fast");
    BOOST_CHECK(fails(registry.select(gemm(dtype::i8)), errc::no_capable_backend, "asked for"));
  }
  BOOST_CHECK_EQUAL(chosen(), "plain");
  std::vector<std::string> elsewhere;
  std::thread{[&, captured = backend_choice::current()] {
    elsewhere.push_back(chosen());
    const scoped_backend adopted{captured};
    elsewhere.push_back(chosen());
  }}.join();
  BOOST_CHECK((elsewhere == std::vector<std::string>{"fast", "plain"}));
}

BOOST_AUTO_TEST_CASE(selection_is_safe_while_others_change_the_registry) {
  std::atomic<int> failures{0};
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int thread = 0; thread < 4; ++thread)
      threads.emplace_back([&, thread] {
        for (int round = 0; round < 50; ++round) {
          const bool fine = registry.add(kernel(std::to_string(thread * 100 + round), round)) &&
                            registry.set_enabled("kernel", "fast", round % 2 == 0) &&
                            registry.select(gemm());
          failures += fine ? 0 : 1;
        }
      });
  }
  BOOST_CHECK_EQUAL(failures, 0);
  BOOST_CHECK_EQUAL(registry.list().size(), 202U);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
