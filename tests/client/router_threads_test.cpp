// The threads of the `experts` client, over real transports. It starts no actor system, so that
// TSan can see all of it: the control ports and the hosts are stand-ins.

#include <support/threaded_clients.hpp>

#include <towpath/client/experts.hpp>
#include <towpath/experts/protocol.hpp>

#include <numeric>

namespace towpath::test {
namespace {

namespace wire = detail::experts;

constexpr std::uint32_t hidden = 16;
constexpr std::uint32_t all_experts = 4;

/// Its expert number `n` multiplies a token by `n + 1`.
class scaling_host final : public transport_events {
public:
  explicit scaling_host(transport& path) : path_(path) {}

  void on_opened(channel_id channel) override {
    wire::catalogue offer{{"m", 1, hidden, all_experts, {0}}, "plain/1/f32"};
    for (std::uint32_t index = 0; index < all_experts; ++index)
      offer.experts.push_back({{0, index}, index + 1});
    static_cast<void>(path_.send(channel, {frame_kind::notice, 0, encode(offer)}));
  }

  void on_frame(channel_id channel, frame content) override {
    if (content.kind != frame_kind::request)
      return;
    const auto wanted = must(wire::decode_request(content.payload));
    std::array<float, hidden> row{};
    byte_buffer reply(wire::reply_header_bytes + wanted.tokens.size() * sizeof row);
    for (std::size_t at = 0; at < wanted.tokens.size(); ++at) {
      std::memcpy(row.data(), &wanted.x[wanted.tokens[at] * sizeof row], sizeof row);
      for (auto& value : row)
        value *= static_cast<float>(wanted.experts[at] + 1);
      std::memcpy(&reply[wire::reply_header_bytes + at * sizeof row], row.data(), sizeof row);
    }
    wire::seal_reply(reply, 0);
    static_cast<void>(path_.send(channel, {frame_kind::reply, content.call, std::move(reply)}));
  }

  void on_closed(channel_id, const error&) override {}

private:
  transport& path_;
};

/// Success means that the numbers are right.
status forward(experts& router, std::uint32_t seed, const forward_options& options = {}) {
  const std::int64_t tokens = 1 + seed % 7;
  std::vector<float> x(tokens * hidden);
  std::iota(x.begin(), x.end(), static_cast<float>(seed % 1000));
  std::vector<float> out(x.size());
  std::vector<float> weights(tokens * 2, 0.5F);
  std::vector<std::uint32_t> ids(weights.size());
  for (std::size_t at = 0; at < ids.size(); ++at)
    ids[at] = (seed + at) % all_experts;
  auto done =
      router.forward(0, tensor_view::contiguous(x.data(), dtype::f32, {tokens, hidden}),
                     tensor_view::contiguous(ids.data(), dtype::u32, {tokens, 2}),
                     tensor_view::contiguous(weights.data(), dtype::f32, {tokens, 2}),
                     tensor_view::contiguous(out.data(), dtype::f32, {tokens, hidden}), options);
  for (std::size_t at = 0; done && at < x.size(); ++at) {
    const auto first = at / hidden * 2;
    if (out[at] != x[at] * static_cast<float>(ids[first] + ids[first + 1] + 2) / 2)
      return error{errc::internal, "wrong numbers"};
  }
  return done;
}

struct three_hosts {
  three_hosts() {
    backends();
    start("steady:1", "shm");
    start("shm:1", "shm");
    start("tcp:1", "tcp");
  }

  void start(const std::string& address, const std::string& name) const {
    const auto path = must(make_transport(name, {.listen = true}));
    path->start(std::make_shared<scaling_host>(*path));
    ports->add(address, name, path);
  }

  result<experts> connect(duration timeout = 60s) const {
    return experts::connect_in(environment_of(ports), {{"steady:1"}, {"shm:1"}, {"tcp:1"}},
                               {.connect_timeout = timeout});
  }

  static bool uses_all(const experts& router) {
    return std::ranges::all_of(router.hosts(), [](const expert_host_status& each) {
      return each.problem.empty() && each.answered > 0;
    });
  }

  std::shared_ptr<stand_in_ports> ports = std::make_shared<stand_in_ports>();
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(router_threads_test, three_hosts)

BOOST_AUTO_TEST_CASE(concurrent_calls_stay_right_while_hosts_close_and_return) {
  auto router = must(connect());
  BOOST_TEST(router.hosts().at(2).transport == "tcp");
  repeaters callers;
  callers.add(4, [&router](std::uint32_t turn) { return forward(router, turn); });
  for (int round = 0; round < 8; ++round) {
    const std::string name = round % 2 == 0 ? "shm" : "tcp";
    BOOST_CHECK(eventually([&router] { return uses_all(router); }));
    ports->stop(name + ":1");
    BOOST_CHECK(eventually([&router] { return !uses_all(router); }));
    callers.wait_for_more_turns();
    start(name + ":1", name);
  }
}

BOOST_AUTO_TEST_CASE(calls_that_time_out_and_changes_of_hosts_disturb_no_other_call) {
  auto router = must(connect());
  repeaters callers;
  callers.add(2, [&router](std::uint32_t turn) { return forward(router, turn); });
  callers.add(2, [&router](std::uint32_t turn) {
    auto done = forward(router, turn, {.timeout = turn % 200 * 1us});
    return done || done.error().code != errc::timeout ? done : status{};
  });
  repeaters changers;
  changers.add(1, [&router](std::uint32_t) { return router.reconnect("shm:1"); });
  changers.add(1, [&router](std::uint32_t) {
    auto removed = router.deregister("tcp:1");
    return removed ? router.add_host({"tcp:1"}) : removed;
  });
  for (int round = 0; round < 5; ++round) {
    changers.wait_for_more_turns();
    callers.wait_for_more_turns();
    must(router.select(0, 1));
    BOOST_TEST(router.model().hidden_size == hidden);
  }
}

BOOST_AUTO_TEST_CASE(a_reset_ends_calls_under_way_by_name_or_not_at_all) {
  auto router = must(connect());
  repeaters callers;
  callers.add(3, [&router](std::uint32_t turn) {
    auto done = forward(router, turn);
    return done || done.error().code != errc::stale_handle ? done : status{};
  });
  for (int round = 0; round < 10; ++round) {
    callers.wait_for_more_turns();
    must(router.reset());
  }
}

BOOST_AUTO_TEST_CASE(a_router_can_be_closed_while_it_connects_and_while_replies_arrive) {
  repeaters users;
  users.add(3, [this](std::uint32_t turn) -> status {
    // The short timeouts end the wait, and often the router, in the middle of its handshakes.
    auto router = connect(turn % 2 == 0 ? duration{60s} : turn % 20 * 100us);
    if (!router)
      return turn % 2 == 0 ? status{router.error()} : status{};
    auto done = forward(*router, turn);
    static_cast<void>(forward(*router, turn, {.timeout = 20us}));
    return done;
  });
  for (int round = 0; round < 3; ++round)
    users.wait_for_more_turns();
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
