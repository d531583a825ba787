#include <support/checks.hpp>
#include <support/kv_data.hpp>

#include <fmt/core.h>

#include <set>

namespace towpath::test {
namespace {

std::string last_key(const result<kv_keys>& keys) {
  const auto made = must(keys);
  const auto blocks = made.blocks();
  std::string digits;
  for (const auto byte : blocks.back().bytes)
    digits += fmt::format("{:02x}", byte);
  return digits;
}

} // namespace

BOOST_AUTO_TEST_SUITE(keys_test)

// The digests come from Python's hashlib, following docs/formats.md. They must never change.
BOOST_AUTO_TEST_CASE(keys_are_those_of_the_documented_format) {
  const kv_scope scope{"acme", {"lora"}};
  BOOST_CHECK_EQUAL(last_key(kv_keys::from_tokens(small_model(), prompt(0, 2), scope)),
                    "0ddb69139d51c16751ca4642aca2eb3084ea587c56c277b4b4563686e1a99c31");
  BOOST_CHECK_EQUAL(
      last_key(kv_keys::from_engine(small_model(), std::vector<std::string>{"page"}, scope)),
      "219f6b5aa2e3afdd58315886f456cbf4b561e835d1fd100bbaf46ebba8983d0a");
}

BOOST_AUTO_TEST_CASE(everything_that_shapes_the_bytes_changes_the_key) {
  using change = void (*)(kv_model&, kv_scope&, std::vector<token_id>&);
  const std::vector<change> changes{
      [](auto&, auto&, auto&) {},
      [](auto& model, auto&, auto&) { model.name = "other"; },
      [](auto& model, auto&, auto&) { model.revision = "r2"; },
      [](auto& model, auto&, auto&) {
        model = {"test/smallr", "1", model.type, 4, model.layers};
      },
      [](auto& model, auto&, auto&) { model.type = dtype::f16; },
      [](auto& model, auto&, auto&) { model.block_tokens = 8; },
      [](auto& model, auto&, auto&) { model.layers.pop_back(); },
      [](auto& model, auto&, auto&) {
        model.layers[1] = {4, 48, 16};
      },
      [](auto& model, auto&, auto&) {
        model.layers[1] = {4, 32, 32, layer_kind::sliding_window, 128};
      },
      [](auto&, auto& scope, auto&) { scope.salt = "ab"; },
      [](auto&, auto& scope, auto&) { scope.extra = {"ab"}; },
      [](auto&, auto& scope, auto&) {
        scope.extra = {"a", "b"};
      },
      [](auto&, auto& scope, auto&) { scope.extra = {""}; },
      [](auto&, auto& scope, auto&) {
        scope = {"a", {"b"}};
      },
      [](auto&, auto&, auto& tokens) { ++tokens.front(); },
  };
  std::set<std::string> keys;
  for (const auto apply : changes) {
    auto model = small_model();
    kv_scope scope;
    auto tokens = prompt(0, 2);
    apply(model, scope, tokens);
    keys.insert(last_key(kv_keys::from_tokens(model, tokens, scope)));
  }
  BOOST_CHECK_EQUAL(keys.size(), changes.size());
}

BOOST_AUTO_TEST_CASE(only_whole_blocks_have_keys) {
  auto tokens = prompt(0, 3);
  tokens.pop_back();
  BOOST_CHECK_EQUAL(last_key(kv_keys::from_tokens(small_model(), tokens)),
                    last_key(kv_keys::from_tokens(small_model(), prompt(0, 2))));
  BOOST_CHECK_EQUAL(must(kv_keys::from_tokens(small_model(), {})).size(), 0U);
}

BOOST_AUTO_TEST_CASE(models_and_requests_past_the_limits_are_refused_by_name) {
  auto model = small_model();
  BOOST_CHECK(fails(kv_keys::from_tokens(model, prompt(0, 262145)), errc::invalid_argument,
                    "limit is 262144"));
  BOOST_CHECK(fails(kv_keys::from_tokens(model, {}, {std::string(1025, 'x')}),
                    errc::invalid_argument, "salt"));
  model.layers[1].kind = layer_kind::state_space;
  model.layers[0].group = 1;
  BOOST_CHECK(fails(model.validate(), errc::invalid_argument, "states and tokens together"));
  model.layers[0].group = 256;
  BOOST_CHECK(fails(model.validate(), errc::invalid_argument, "the last is 255"));
  model.layers[0].group = 0;
  model.layers[1] = {UINT32_MAX, UINT32_MAX, UINT32_MAX};
  BOOST_CHECK(fails(model.validate(), errc::invalid_argument, "limit"));
  model.block_tokens = 0;
  BOOST_CHECK(
      fails(kv_keys::from_tokens(model, prompt(0, 1)), errc::invalid_argument, "block_tokens"));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
