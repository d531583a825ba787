// A user's program, for the tests that make it run out of something:
//   short_user relay TYPE | cache ADDRESS TRANSPORT | embedded FOLDER | router ADDRESS TRANSPORT
// It prints each error, and tries the same call again until $PATIENCE seconds have passed. The
// status is 0 if all calls succeeded in the end, 3 if one did not, and 4 for wrong bytes.

#include <support/kv_data.hpp>

#include <towpath/client/experts.hpp>
#include <towpath/client/kv_cache.hpp>
#include <towpath/client/relay.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/testing/random_batch.hpp>

#include <cstdio>
#include <thread>

namespace towpath::test {
namespace {

using namespace std::chrono_literals;

const char* const given_patience = std::getenv("PATIENCE"); // NOLINT(concurrency-mt-unsafe)
const duration patience = 1s * (given_patience ? std::strtol(given_patience, nullptr, 10) : 0);
const duration timeout = given_patience != nullptr && patience == 0s ? 300ms : 3s;
constexpr std::size_t blocks = 8;

struct gave_up {};
struct wrong_bytes {};

template <class Call>
auto insist(const Call& call) {
  const auto deadline = steady_clock::now() + patience;
  for (;; std::this_thread::sleep_for(20ms)) {
    auto outcome = call();
    if (outcome)
      return outcome;
    const auto& [code, message] = outcome.error();
    static_cast<void>(std::fprintf(stderr, "%s: %s\n", to_string(code).data(), message.c_str()));
    if (steady_clock::now() >= deadline)
      throw gave_up{};
  }
}

void expect(bool is_right) {
  if (!is_right)
    throw wrong_bytes{};
}

void use_relay(const std::string& type) {
  const relay_options options{.slot_size_mb = 4};
  const auto sender = *insist([&] { return create_relay(type, options); });
  const auto receiver = *insist([&] { return create_relay(type, options); });
  // These go inside a frame, in place, and through the pool on several threads.
  for (const std::int64_t size : {1 << 10, 100 << 10, 5 << 20}) {
    std::vector<std::uint8_t> sent(size, 7);
    std::vector<std::uint8_t> got(size);
    static_cast<void>(insist([&]() -> status {
      auto put = sender->put_async({tensor_view::contiguous(sent.data(), dtype::u8, {size})},
                                   {.stage = size > 1 << 20, .timeout = timeout});
      TOWPATH_CHECK(put.wait_for_admission());
      return receiver
          ->get_async(put.metadata(), {tensor_view::contiguous(got.data(), dtype::u8, {size})}, {})
          .wait_for_completion(timeout);
    }));
    expect(got == sent);
  }
}

void use_cache(kv_cache cache) {
  const auto keys = *insist([&] { return cache.keys(prompt(1, blocks)); });
  const auto tokens = blocks * small_model().block_tokens;
  const kv_data source{small_model(), tokens, 1};
  const kv_data loaded{small_model(), tokens};
  static_cast<void>(insist([&]() -> status {
    TOWPATH_CHECK(cache.store(keys, source.tensors(), timeout));
    TOWPATH_CHECK(cache.flush(timeout));
    TOWPATH_TRY(count, cache.load(keys, loaded.tensors(), timeout));
    return count == blocks ? status{} : fail(errc::not_found, "loaded only {} blocks", count);
  }));
  expect(loaded.equals(source, tokens));
}

void use_router(const std::string& address, const std::string& transport) {
  experts_options options;
  options.require = transport;
  options.connect_timeout = timeout;
  auto router = *insist([&] { return experts::connect({{address}}, options); });
  // The shapes are those of tests/support/checkpoints.py.
  const detail::experts::model_identity model{.hidden = 64, .experts_per_layer = 4, .layers = {1}};
  std::array<byte_buffer, 2> outputs;
  for (auto& each : outputs) {
    const detail::experts::random_batch batch{model, 40, 2, dtype::f32, 1};
    static_cast<void>(insist([&, views = batch.views] {
      return router.forward(views.layer, views.x, views.expert_ids, views.weights, views.out,
                            {.timeout = timeout});
    }));
    each = batch.out;
  }
  expect(outputs[0] == outputs[1]);
}

void run(const std::string& what, const std::string& where, const std::string& transport) {
  kv_cache_options options;
  options.require = transport;
  options.connect_timeout = timeout;
  node_config node;
  node.memory = 1 << 20;
  node.disk.directories = {where};
  node.disk.size = 1 << 20;
  if (what == "relay")
    use_relay(where);
  else if (what == "cache")
    use_cache(*insist([&] { return kv_cache::connect(where, small_model(), options); }));
  else if (what == "embedded")
    use_cache(*insist([&] { return kv_cache::embed(node, small_model()); }));
  else
    use_router(where, transport);
}

} // namespace
} // namespace towpath::test

int main(int argc, char** argv) try {
  if (argc < 3)
    return 2;
  towpath::test::run(argv[1], argv[2], argc > 3 ? argv[3] : "");
  return 0;
} catch (const towpath::test::wrong_bytes&) {
  return 4;
} catch (const towpath::test::gave_up&) {
  return 3;
} catch (const std::bad_alloc&) {
  // This program's own vectors and strings can fail too.
  static_cast<void>(std::fputs("out_of_memory: bad_alloc\n", stderr));
  return 3;
}
