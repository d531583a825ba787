// How a relay uses a transport that fails for a while, or that is slow to expose a tensor.

#include <support/relays.hpp>

#include <towpath/client/backends.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/transports/forwarding_transport.hpp>

namespace towpath::test {
namespace {

struct controls {
  std::atomic<bool> is_down{false};
  std::atomic<int> dials{0};
  /// A dial while this is set never opens.
  std::atomic<bool> is_silent{false};
  std::atomic<int> pulls{0};
  std::atomic<bool> holds_exposes{false};
  std::atomic<bool> holds_withdrawals{false};
  std::atomic<int> exposes{0};
  std::atomic<int> withdrawals{0};
};

/// While the path is down, neither side takes the end of a channel for the end of its peer.
struct cable final : transport_events {
  cable(std::shared_ptr<transport_events> user, std::shared_ptr<controls> steering)
      : events(std::move(user)), steer(std::move(steering)) {}

  void on_opened(channel_id channel) override { events->on_opened(channel); }
  void on_frame(channel_id channel, frame content) override {
    events->on_frame(channel, std::move(content));
  }
  void on_closed(channel_id channel, const error& reason) override {
    events->on_closed(channel,
                      steer->is_down ? error{errc::unreachable, "the cable is out"} : reason);
  }

  std::shared_ptr<transport_events> events;
  std::shared_ptr<controls> steer;
};

/// It is better than shm, and takes its time over tensors of `slow_bytes`.
class steered_transport final : public forwarding_transport {
public:
  static constexpr std::size_t slow_bytes = 100'000;

  steered_transport(std::shared_ptr<transport> tcp, std::shared_ptr<controls> steering)
      : forwarding_transport("steered", std::move(tcp)), controls_(std::move(steering)) {}

  void start(std::shared_ptr<transport_events> events) override {
    inner().start(std::make_shared<cable>(std::move(events), controls_));
  }

  result<channel_id> dial(const channel_ticket& ticket) override {
    ++controls_->dials;
    if (controls_->is_silent)
      return channel_id{UINT32_MAX};
    TOWPATH_TRY(channel, inner().dial(ticket));
    if (controls_->is_down)
      close(channel, {errc::unreachable, "the cable is out"});
    return channel;
  }

  status pull(channel_id channel, const pull_request& request,
              const std::function<bool()>& stopped) override {
    ++controls_->pulls;
    if (!controls_->is_down)
      return inner().pull(channel, request, stopped);
    close(channel, {errc::unreachable, "the cable is out"});
    eventually([&stopped] { return stopped(); });
    return fail(errc::io, "the cable is out");
  }

  bool exposes_slowly(const tensor_view& tensor) const override {
    return tensor.bytes() == slow_bytes;
  }

  result<exposure> expose(channel_id channel, const tensor_view& tensor) override {
    TOWPATH_TRY(exposed, inner().expose(channel, tensor));
    if (!exposes_slowly(tensor))
      return exposed;
    ++controls_->exposes;
    eventually([this] { return !controls_->holds_exposes; });
    return exposure{exposed.remote, {nullptr, [steering = controls_, hold = exposed.hold](void*) {
                                       eventually([&] { return !steering->holds_withdrawals; });
                                       ++steering->withdrawals;
                                     }}};
  }

private:
  std::shared_ptr<controls> controls_;
};

struct steered_stages : two_stages {
  steered_stages() {
    const auto make =
        [steering = steer](const transport_config& config) -> result<std::shared_ptr<transport>> {
      return std::make_shared<steered_transport>(must(make_transport("tcp", config)), steering);
    };
    must(register_transport("steered", make, 500));
    sender = must(create_relay("auto", {.slot_size_mb = 1, .credentials = test_credentials()}));
    receiver = must(
        create_relay("auto", {.slot_size_mb = 1, .rank = 1, .credentials = test_credentials()}));
    must(backends().set_enabled("transport", "steered", false));
  }

  relay_route route() const {
    return must(receiver->explain(sender->put_async({}, {}).metadata()));
  }

  std::shared_ptr<controls> steer = std::make_shared<controls>();
};

// They bring their own transport, so one run is enough.
bool is_first_variant(boost::unit_test::test_unit_id) {
  return variant() == "shm";
}

} // namespace

BOOST_FIXTURE_TEST_SUITE(relay_paths_test, steered_stages,
                         *boost::unit_test::precondition(is_first_variant))

BOOST_AUTO_TEST_CASE(a_receiver_returns_to_a_better_path_and_can_fall_back_again) {
  numbers source{one_mib, 1};
  auto waiting = sender->put_async({source.view()}, {.dst_ranks = {1}});
  steer->is_down = true;
  BOOST_REQUIRE(hands_over(one_mib));
  BOOST_TEST(route().transport == "shm");
  BOOST_TEST(route().reasons.back() == "steered: the cable is out");
  steer->is_down = false;
  BOOST_REQUIRE(eventually([this] { return hands_over(one_mib) && steer->pulls != 0; }));
  BOOST_TEST(route().transport == "steered");
  BOOST_TEST(steer->dials == 2);

  // The sender has not taken the change of path for the end of the rank.
  numbers got{one_mib};
  must(get(waiting, got));
  BOOST_CHECK(got == source && waiting.wait_for_completion());
  steer->is_down = true;
  BOOST_REQUIRE(hands_over(one_mib));
  BOOST_TEST(route().transport == "shm");
}

BOOST_AUTO_TEST_CASE(no_get_waits_for_the_try_of_a_better_path) {
  BOOST_REQUIRE(hands_over(one_mib));
  steer->is_down = true;
  BOOST_REQUIRE(hands_over(one_mib));
  steer->is_silent = true;
  BOOST_REQUIRE(eventually([this] { return hands_over(4096) && steer->dials == 2; }));
  // The try is given up only after half a minute.
  numbers source{one_mib, 1};
  numbers got{one_mib};
  const auto put = sender->put_async({source.view()}, {});
  must(receiver->get_async(put.metadata(), {got.view()}, {}).wait_for_completion(10s));
  BOOST_CHECK(got == source && steer->dials == 2);
}

BOOST_AUTO_TEST_CASE(a_slow_exposure_holds_up_only_its_own_put_which_outlasts_it) {
  for (const bool cancels : {false, true}) {
    const int before = steer->exposes;
    steer->holds_exposes = steer->holds_withdrawals = true;
    numbers source{steered_transport::slow_bytes, 1};
    numbers got{steered_transport::slow_bytes};
    auto put = sender->put_async({source.view()}, {});
    auto getting = receiver->get_async(put.metadata(), {got.view()}, {});
    BOOST_CHECK(eventually([&] { return steer->exposes > before; }));
    if (cancels)
      put.cancel();
    BOOST_CHECK(hands_over(one_mib) && !put.wait_for(relay_step::ended, 0ms));
    steer->holds_exposes = false;
    if (cancels)
      BOOST_CHECK(fails(getting.wait_for_completion(), errc::stale_handle));
    else
      BOOST_CHECK(getting.wait_for_completion() && got == source);
    BOOST_CHECK(hands_over(one_mib) && !put.wait_for(relay_step::ended, 0ms));
    steer->holds_withdrawals = false;
    BOOST_TEST(bool{put.wait_for_completion()} == !cancels);
    BOOST_TEST(steer->withdrawals == before + 1);
  }
  BOOST_CHECK(all_credit_is_back());
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
