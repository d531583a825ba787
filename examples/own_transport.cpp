// Adds a transport from outside Towpath. This one leaves the work to tcp, counts the requests that
// it carries, and refuses to pull more at once than a setting allows. A relay and a KV cache then
// use it by its name.

#include <towpath/client/kv_cache.hpp>
#include <towpath/client/relay.hpp>
#include <towpath/node/local_node.hpp>
#include <towpath/transports/forwarding_transport.hpp>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>

#include <atomic>
#include <charconv>
#include <iostream>
#include <numeric>

namespace {

using namespace towpath;

std::atomic<std::uint64_t> pulled_bytes{0};
std::atomic<std::uint64_t> transfers{0};

class metered_transport final : public forwarding_transport {
public:
  metered_transport(std::shared_ptr<transport> tcp, std::uint64_t max_pull)
      : forwarding_transport("metered", std::move(tcp)), max_pull_(max_pull) {}

  status pull(channel_id channel, const pull_request& request,
              const std::function<bool()>& stopped) override {
    if (request.range.size() > max_pull_)
      return error{errc::invalid_argument, "the tensor is too large; raise metered_max_pull"};
    pulled_bytes += request.range.size();
    return inner().pull(channel, request, stopped);
  }

  result<transfer_report> transfer(channel_id channel, const transfer_request& request,
                                   const std::function<bool()>& stopped) override {
    ++transfers;
    return inner().transfer(channel, request, stopped);
  }

private:
  std::uint64_t max_pull_;
};

result<std::shared_ptr<transport>> make_metered(const transport_config& config) {
  std::uint64_t max_pull = UINT64_MAX;
  if (const auto set = config.settings.find("metered_max_pull"); set != config.settings.end()) {
    const auto& text = set->second;
    if (std::from_chars(text.data(), text.data() + text.size(), max_pull).ec != std::errc{})
      return error{errc::invalid_argument, "metered_max_pull must be a number of bytes"};
  }
  const auto tcp = make_transport("tcp", config);
  if (!tcp)
    return tcp.error();
  return std::make_shared<metered_transport>(*tcp, max_pull);
}

status relay_floats(std::int64_t count) {
  const relay_options options{.slot_size_mb = 8, .extra = {{"metered_max_pull", "1000000"}}};
  const auto sender = create_relay("metered", options);
  const auto receiver = create_relay("metered", options);
  if (!sender || !receiver)
    return (sender ? receiver : sender).error();
  std::vector<float> sent(count, 0.5F);
  std::vector<float> received(count);
  const auto put =
      (*sender)->put_async({tensor_view::contiguous(sent.data(), dtype::f32, {count})}, {});
  auto get = (*receiver)->get_async(
      put.metadata(), {tensor_view::contiguous(received.data(), dtype::f32, {count})}, {});
  if (auto outcome = get.wait_for_completion(); !outcome)
    return outcome;
  return received == sent ? status{} : error{errc::internal, "the tensor has changed"};
}

/// One layer with one head, for one block of 16 tokens.
kv_tensors tensors_in(std::vector<float>& values) {
  const auto both = tensor_view::contiguous(values.data(), dtype::f32, {2, 1, 16, 64});
  return *kv_tensors::dense({{*both.select(0, 0), *both.select(0, 1)}});
}

status cache_a_block() {
  caf::actor_system_config settings;
  caf::actor_system system{settings};
  const auto node = local_node::listen(system, {.listen = "127.0.0.1:0", .memory = 1 << 20});
  if (!node)
    return node.error();
  const kv_model model{.name = "org/name",
                       .revision = "main",
                       .type = dtype::f32,
                       .block_tokens = 16,
                       .layers = {1, {1, 64, 64}}};
  auto cache = kv_cache::connect(node->address(), model, {.require = "metered"});
  if (!cache)
    return cache.error();
  const auto keys = *cache->keys(std::vector<token_id>(16, 7));
  std::vector<float> stored(2 * 16 * 64);
  std::iota(stored.begin(), stored.end(), 1.0F);
  std::vector<float> loaded(stored.size());
  if (const auto counts = cache->store(keys, tensors_in(stored)); !counts)
    return counts.error();
  if (const auto blocks = cache->load(keys, tensors_in(loaded)); !blocks)
    return blocks.error();
  return loaded == stored ? status{} : error{errc::internal, "the block has changed"};
}

} // namespace

int main() {
  const auto registered = register_transport("metered", make_metered);
  for (const auto& outcome : {registered, relay_floats(100'000), cache_a_block()}) {
    if (!outcome) {
      std::cerr << "error: " << outcome.error().message << '\n';
      return 1;
    }
  }
  const auto too_large = relay_floats(1'000'000);
  std::cout << "pulled " << pulled_bytes << " bytes, made " << transfers
            << " transfers, and refused one: " << too_large.error().message << '\n';
  return pulled_bytes == 400'000 && transfers == 2 && !too_large ? 0 : 1;
}
