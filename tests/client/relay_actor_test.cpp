#include <support/relays.hpp>

#include <towpath/client/backends.hpp>
#include <towpath/client/spawn_relay.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/transports/forwarding_transport.hpp>
#include <towpath/transports/net/tcp_socket.hpp>
#include <towpath/transports/transport.hpp>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/scoped_actor.hpp>

#include <filesystem>
#include <fstream>
#include <set>

namespace towpath::test {
namespace {

/// With one scheduler thread, a relay that blocked it would hang the test.
struct one_thread_config : caf::actor_system_config {
  one_thread_config() {
    set("scheduler.policy", caf::atom("sharing"));
    set("scheduler.max-threads", 1);
  }
};

template <class Reply, class Pending>
Reply receive(Pending&& pending) {
  Reply reply;
  std::forward<Pending>(pending).receive(
      [&reply](Reply& got) { reply = std::move(got); },
      [](const caf::error&) { BOOST_FAIL("the relay did not answer"); });
  return reply;
}

/// The copy threads belong to the process, and stay once any large copy has started them.
std::size_t count_own_threads() {
  std::size_t count = 0;
  for (const auto& each : std::filesystem::directory_iterator{"/proc/self/task"}) {
    std::string name;
    std::ifstream{each.path() / "comm"} >> name;
    count += name == "towpath-copy" ? 0 : 1;
  }
  return count;
}

struct two_actors {
  relay_actor spawn(bool sends) {
    relay_options options{.slot_size_mb = 1, .credentials = test_credentials()};
    const auto type = relay_type_for(variant(), sends, options);
    return must(spawn_relay(system, type, options));
  }

  template <class Reply = msg::relay_done, class Request>
  Reply ask(const relay_actor& relay, Request request) {
    return receive<Reply>(self->request(relay, caf::infinite, std::move(request)));
  }

  relay_metadata put(numbers& source, put_options options = {}, std::uint64_t tag = 0) {
    return must(
        ask<msg::relay_published>(sender, msg::relay_put{{source.view()}, std::move(options), tag})
            .metadata);
  }

  status get(const relay_metadata& metadata, numbers& into) {
    return ask(receiver, msg::relay_get{metadata, {into.view()}}).outcome;
  }

  status wait(const relay_metadata& metadata, relay_step step = relay_step::ended) {
    return ask(sender, msg::relay_wait{metadata.put, step}).outcome;
  }

  relay_stats stats(const relay_actor& relay) {
    return must(ask<msg::relay_stats_reply>(relay, msg::relay_get_stats{}).stats);
  }

  one_thread_config config;
  caf::actor_system system{config};
  caf::scoped_actor self{system};
  /// Each has a pool of 4 MiB.
  relay_actor sender = spawn(true);
  relay_actor receiver = spawn(false);
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(relay_actor_test, two_actors)

BOOST_AUTO_TEST_CASE(actors_exchange_tensors_with_each_other_and_with_the_client_api) {
  const auto api = two_stages::stage(false);
  const auto api_sender = two_stages::stage(true);
  for (const std::size_t size : {std::size_t{64}, 3 * one_mib}) {
    numbers source{size, 1};
    std::vector<numbers> got(3, numbers{size});
    const auto metadata = put(source, {.receivers = 2});
    must(get(metadata, got[0]));
    must(api->get_async(metadata, {got[1].view()}, {}).wait_for_completion());
    must(wait(metadata));
    auto from_api = api_sender->put_async({source.view()}, {});
    must(get(from_api.metadata(), got[2]));
    must(from_api.wait_for_completion());
    BOOST_CHECK_EQUAL(std::ranges::count(got, source), 3);
  }
  BOOST_CHECK_EQUAL(stats(sender).used_bytes, 0);
}

BOOST_AUTO_TEST_CASE(bad_requests_get_named_errors) {
  numbers source{one_mib, 1};
  numbers small{64};
  BOOST_CHECK(
      fails(ask<msg::relay_published>(sender, msg::relay_put{{}, {.receivers = 0}}).metadata,
            errc::invalid_argument, "at least one receiver"));
  const auto metadata = put(source, {.timeout = 20ms});
  BOOST_CHECK(fails(get(metadata, small), errc::invalid_argument, "cannot get"));
  BOOST_CHECK(fails(wait(metadata), errc::timeout, "never came"));
  BOOST_CHECK(fails(wait(metadata), errc::not_found, "has been asked for"));
  BOOST_CHECK(fails(get(metadata, source), errc::stale_handle));
  BOOST_CHECK(fails(ask<msg::relay_lent>(sender, msg::relay_allocate{dtype::u8, {5 << 20}}).tensors,
                    errc::out_of_memory, "pool of 4 MiB"));
  BOOST_CHECK(fails(spawn_relay(system, "pigeon"), errc::not_found, "known: auto"));
  BOOST_CHECK(fails(spawn_relay(system, "tcp", {.credits = 0}), errc::invalid_argument, "credits"));
}

BOOST_AUTO_TEST_CASE(a_put_gives_its_metadata_before_it_has_credit_and_cancel_goes_by_tag) {
  numbers source{3 * one_mib, 1};
  numbers got{3 * one_mib};
  const auto first = put(source, {}, 1);
  must(wait(first, relay_step::admitted));
  const auto second = put(source, {}, 2);
  auto admission =
      self->request(sender, caf::infinite, msg::relay_wait{second.put, relay_step::admitted});
  const caf::scoped_actor other{system};
  must(receive<msg::relay_done>(other->request(sender, caf::infinite, msg::relay_cancel{1}))
           .outcome);
  BOOST_CHECK(stats(sender).operations == 2 && stats(sender).used_bytes == 3 * one_mib);
  must(ask(sender, msg::relay_cancel{1}).outcome);
  BOOST_CHECK_EQUAL(stats(sender).operations, 1);
  BOOST_CHECK(fails(wait(first), errc::cancelled));
  BOOST_CHECK(receive<msg::relay_done>(admission).outcome);
  BOOST_CHECK(get(second, got) && wait(second) && got == source);
}

BOOST_AUTO_TEST_CASE(cleanup_ends_the_puts_and_gets_of_one_request) {
  numbers source{one_mib, 1};
  numbers got{one_mib};
  const auto doomed = put(source, {.request_id = "a"});
  const auto spared = put(source, {.request_id = "b"});
  const auto silent = must(tcp_listen({"127.0.0.1", 0}));
  auto nowhere = doomed;
  nowhere.address = local_address(silent.get()).to_string();
  auto stuck = self->request(sender, caf::infinite, msg::relay_get{nowhere, {got.view()}, {"a"}});
  must(ask(sender, msg::relay_cleanup{"a"}).outcome);
  BOOST_CHECK_EQUAL(stats(sender).operations, 1);
  BOOST_CHECK(fails(receive<msg::relay_done>(stuck).outcome, errc::cancelled, "\"a\""));
  BOOST_CHECK(fails(wait(doomed), errc::cancelled, "\"a\""));
  BOOST_CHECK(get(spared, got) && wait(spared) && got == source);
}

BOOST_AUTO_TEST_CASE(an_allocation_is_lent_and_returns_when_it_is_dropped) {
  auto pooled =
      must(ask<msg::relay_lent>(sender, msg::relay_allocate{dtype::u8, {1 << 20}}).tensors);
  static_cast<char*>(pooled.views[0].data)[5] = 'a';
  const auto metadata =
      must(ask<msg::relay_published>(sender, msg::relay_put{pooled.views}).metadata);
  auto lent = ask<msg::relay_lent>(receiver, msg::relay_borrow{metadata}).tensors;
  if (two_stages::shares_memory()) {
    const auto borrowed = must(std::move(lent));
    BOOST_CHECK_EQUAL(static_cast<const char*>(borrowed.views[0].data)[5], 'a');
  } else {
    BOOST_CHECK(fails(lent, errc::not_implemented, "only shared memory"));
  }
  BOOST_CHECK_EQUAL(bool{wait(metadata)}, two_stages::shares_memory());
  BOOST_CHECK_EQUAL(stats(sender).used_bytes, one_mib);
  pooled = {};
  BOOST_CHECK(eventually([this] { return stats(sender).used_bytes == 0; }));
}

BOOST_AUTO_TEST_CASE(a_requester_that_ends_loses_its_puts_unless_they_are_staged) {
  auto source = std::make_shared<numbers>(one_mib, 1);
  numbers got{one_mib};
  relay_metadata plain;
  relay_metadata staged;
  {
    const caf::scoped_actor brief{system};
    const auto publish = [&](bool stage) {
      const msg::relay_put request{{source->view()}, {.stage = stage}, 0, source};
      return must(
          receive<msg::relay_published>(brief->request(sender, caf::infinite, request)).metadata);
    };
    plain = publish(false);
    staged = publish(true);
    must(wait(staged));
    BOOST_CHECK_GT(source.use_count(), 1);
  }
  BOOST_CHECK(eventually([&source] { return source.use_count() == 1; }));
  BOOST_CHECK(fails(get(plain, got), errc::stale_handle));
  BOOST_CHECK(get(staged, got) && got == *source);
}

BOOST_AUTO_TEST_CASE(replies_run_on_the_scheduler_and_never_on_a_transport_thread) {
  numbers source{one_mib, 1};
  numbers got{one_mib};
  std::set<std::thread::id> threads;
  const auto note = [&threads](const msg::relay_done& ended) {
    threads.insert(ended.outcome ? std::this_thread::get_id() : std::thread::id{});
  };
  for (int round = 0; round < 5; ++round)
    self->wait_for(system.spawn(
        [&](caf::event_based_actor* user, const relay_metadata& metadata) {
          note({});
          user->request(receiver, caf::infinite, msg::relay_get{metadata, {got.view()}}).then(note);
          user->request(sender, caf::infinite, msg::relay_wait{metadata.put}).then(note);
        },
        put(source)));
  BOOST_CHECK(threads.size() == 1 && got == source);
}

BOOST_AUTO_TEST_CASE(an_exit_message_answers_what_is_in_flight_and_closes_the_port) {
  numbers source{one_mib, 1};
  for (const auto reason : {caf::exit_reason::user_shutdown, caf::exit_reason::kill}) {
    const auto metadata = put(source);
    auto ended = self->request(sender, caf::infinite, msg::relay_wait{metadata.put});
    self->send_exit(sender, reason);
    BOOST_CHECK(fails(receive<msg::relay_done>(ended).outcome, errc::cancelled, "closed"));
    self->wait_for(sender);
    const auto refuses = [&] {
      return !tcp_connect(must(parse_address(metadata.address)), steady_clock::now() + 5s);
    };
    // An actor that is killed cannot wait for the rest.
    BOOST_CHECK(reason == caf::exit_reason::kill ? eventually(refuses) : refuses());
    sender = spawn(true);
  }
}

BOOST_AUTO_TEST_CASE(a_relay_whose_last_handle_is_gone_ends_its_puts_and_then_leaves_nothing) {
  sender = receiver = nullptr;
  const auto only_self_runs = [this] { return system.registry().running() == 1; };
  BOOST_REQUIRE(eventually(only_self_runs));
  const auto threads = count_own_threads();
  const auto descriptors = count_entries("/proc/self/fd");
  sender = spawn(true);
  receiver = spawn(false);
  numbers source{3 * one_mib, 1};
  numbers got{3 * one_mib};
  const auto metadata = put(source);
  sender = nullptr;
  must(get(metadata, got));
  BOOST_CHECK(got == source);
  receiver = nullptr;
  BOOST_CHECK(eventually(only_self_runs));
  BOOST_CHECK(eventually([&] { return count_own_threads() <= threads; }));
  BOOST_CHECK(eventually([&] { return count_entries("/proc/self/fd") <= descriptors; }));
}

BOOST_AUTO_TEST_CASE(a_registered_transport_is_a_relay_type_and_a_relay_class_is_no_actor) {
  const transport_factory make = [](const auto& wanted) { return make_transport("tcp", wanted); };
  must(register_transport("own", make, -1));
  const relay_options options{.slot_size_mb = 1, .credentials = test_credentials()};
  sender = must(spawn_relay(system, "own", options));
  const auto api = must(create_relay("own", options));
  must(backends().set_enabled("transport", "own", false));
  numbers source{one_mib, 1};
  numbers got{one_mib};
  const auto metadata = put(source);
  must(api->get_async(metadata, {got.view()}, {}).wait_for_completion());
  BOOST_CHECK(got == source && must(api->explain(metadata)).transport == "own");

  const relay_factory mine = [](const relay_options& given) { return create_relay("tcp", given); };
  must(backends().add(
      {.kind = "relay", .name = "whole", .operations = {{"create", {}}}, .implementation = mine}));
  BOOST_CHECK(fails(spawn_relay(system, "whole"), errc::not_implemented, "use create_relay"));
}

BOOST_AUTO_TEST_CASE(pulls_that_block_on_one_sender_delay_no_get_from_another) {
  /// Its pulls over the first channel that has any never end by themselves.
  struct stalling final : forwarding_transport {
    using forwarding_transport::forwarding_transport;

    status pull(channel_id channel, const pull_request& request,
                const std::function<bool()>& stopped) override {
      auto first = channel_id{};
      if (!stalled.compare_exchange_strong(first, channel) && first != channel)
        return inner().pull(channel, request, stopped);
      for (++blocked; !stopped();)
        std::this_thread::sleep_for(1ms);
      return fail(errc::cancelled, "it was stopped");
    }

    std::atomic<channel_id> stalled{};
    std::atomic<unsigned> blocked{0};
  };
  std::shared_ptr<stalling> newest;
  const auto make = [&](const transport_config& config) -> result<std::shared_ptr<transport>> {
    TOWPATH_TRY(inner, make_transport("tcp", config));
    return newest = std::make_shared<stalling>("stalling", inner);
  };
  must(register_transport("stalling", make, -1));
  const relay_options options{.slot_size_mb = 2, .credentials = test_credentials()};
  numbers source{one_mib / 16, 1};
  std::vector<numbers> got(100, numbers{one_mib / 16});
  const auto hung = must(create_relay("stalling", options));
  const auto healthy = must(create_relay("stalling", options));
  const auto reader = must(create_relay("stalling", options));
  must(backends().set_enabled("transport", "stalling", false));
  std::vector<relay_operation> puts;
  const auto get_from = [&](relay& from, numbers& into) {
    puts.push_back(from.put_async({source.view()}, {}));
    return reader->get_async(puts.back().metadata(), {into.view()}, {});
  };
  std::vector<relay_operation> stuck;
  while (stuck.size() + 1 < got.size())
    stuck.push_back(get_from(*hung, got[stuck.size()]));
  BOOST_REQUIRE(eventually([&] { return newest->blocked >= 16; }));
  must(get_from(*healthy, got.back()).wait_for_completion(10s));
  BOOST_CHECK(got.back() == source);
  BOOST_CHECK_EQUAL(newest->blocked, 16U);
  reader->close({});
  for (auto& each : stuck)
    BOOST_CHECK(fails(each.wait_for_completion(), errc::cancelled));
  hung->close({});
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
