#include <support/checks.hpp>
#include <support/variant.hpp>

#include <towpath/control/control_client.hpp>
#include <towpath/control/control_system.hpp>
#include <towpath/control/control_wire.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/node/server.hpp>
#include <towpath/transports/net/peer_link.hpp>

#include <caf/binary_deserializer.hpp>
#include <caf/binary_serializer.hpp>

#include <filesystem>
#include <set>

namespace towpath::test {
namespace {

const std::string odd_text{"\0\xff{}", 4};
const control::credit_holder holder{odd_text, 7};
const channel_ticket ticket{"shm", odd_text, "secret"};

const std::vector<std::pair<control::request, control::reply>> released_calls{
    {control::attach{control::service::relay, incarnation{5}, "tcp", "here"}, ticket},
    {control::join{3, 2}, control::peer_ticket{incarnation{9}, ticket}},
    {control::get_status{control::scope::node}, std::string{"{}"}},
    {control::purge{control::scope::node, {{odd_text, ""}, wall_time{12ms}}},
     purge_counts{{"disk", 3}}},
    {control::purge{}, purge_counts{}},
    {control::list_expert_hosts{}, control::list_expert_hosts::reply{{"a:1", odd_text}}},
    {control::list_expert_hosts{control::scope::node},
     control::list_expert_hosts::reply{{"", "m"}}},
    {control::change_experts{false, "1-2", "3"}, std::uint64_t{4}},
};

const std::vector<std::pair<control::request, control::reply>> credit_calls{
    {control::acquire_credit{holder, 3, 4s, when_hung::quarantine, 6}, credit{lease_id{1}, 2, 3}},
    {control::release_credit{holder, lease_id{8}}, control::done{}},
    {control::cancel_acquire{holder, 6}, control::done{}},
    {control::renew_credits{holder}, control::done{}},
    {control::get_credit_stats{holder}, credit_pool_stats{1, 2, 3, 4}},
    {control::revoke_credits{holder}, control::done{}},
};

struct wire {
  std::vector<char> bytes_of(const caf::message& message) const {
    std::vector<char> bytes;
    BOOST_REQUIRE(!caf::binary_serializer(control->get(), bytes)(message));
    return bytes;
  }

  template <class Message>
  Message carry(const Message& sent) const {
    const auto bytes = bytes_of(caf::make_message(sent));
    caf::message received;
    BOOST_REQUIRE(!caf::binary_deserializer(control->get(), bytes)(received));
    BOOST_REQUIRE(received.match_elements<Message>());
    BOOST_CHECK(bytes_of(received) == bytes);
    return received.get_as<Message>(0);
  }

  control::request carry(const control::request& sent) const {
    return std::visit([this](const auto& each) { return control::request{carry(each)}; }, sent);
  }

  control::reply carry(const control::reply& sent) const {
    return std::visit(
        [this]<class Reply>(const Reply& each) {
          return control::reply{carry(control::answer<Reply>{.value = each}).value};
        },
        sent);
  }

  std::shared_ptr<control_system> control = control_system::shared();
};

std::size_t count_of(const char* folder) {
  return std::distance(std::filesystem::directory_iterator{folder}, {});
}

} // namespace

BOOST_AUTO_TEST_SUITE(control_test)

BOOST_FIXTURE_TEST_CASE(every_message_survives_the_wire_and_version_1, wire) {
  std::set<std::size_t> covered;
  for (const auto& [request, reply] : released_calls) {
    covered.insert(request.index());
    const auto text = must(control::v1::encode(request));
    const auto again = must(control::v1::encode(carry(must(control::v1::decode(carry(text))))));
    BOOST_TEST(again.verb + again.body == text.verb + text.body);
    const auto answer = control::v1::encode(request, reply);
    BOOST_TEST(
        control::v1::encode(request, carry(must(control::v1::decode(request, carry(answer)))))
            .body == answer.body);
  }
  for (const auto& [request, reply] : credit_calls) {
    covered.insert(carry(request).index());
    carry(reply);
    BOOST_TEST(fails(control::v1::encode(request), errc::not_implemented, "protocol 1"));
  }
  BOOST_TEST(covered.size() == std::variant_size_v<control::request>);
  BOOST_TEST(std::get<credit_pool_stats>(carry(credit_calls[4].second)).waiting == 4U);
  BOOST_CHECK(std::get<control::purge>(carry(released_calls[3].first)).record ==
              std::get<control::purge>(released_calls[3].first).record);
}

BOOST_AUTO_TEST_CASE(version_1_names_both_versions_and_unknown_verbs) {
  BOOST_TEST(fails(control::v1::decode({2, "status"}), errc::protocol, "versions 2 and 1"));
  BOOST_TEST(fails(control::v1::decode({1, "dance"}), errc::not_implemented, "\"dance\""));
  BOOST_TEST(fails(control::v1::decode({1, "kv.attach", "{}"}), errc::protocol, "malformed"));
  BOOST_TEST(fails(control::v1::decode(control::attach{}, {1, 0, "{}"}), errc::protocol));
}

BOOST_AUTO_TEST_CASE(calls_share_one_system_and_one_connection_which_ends_when_idle) {
  const auto node = must(
      server::start({.listen = "127.0.0.1:0", .memory = 4096, .credentials = test_credentials()},
                    server::reach::control_port));
  const auto client = make_control_client({test_credentials()});
  const auto descriptors = count_of("/proc/self/fd");
  must(client->ask(node->address(), control::get_status{}, 20s));
  const auto threads = count_of("/proc/self/task");
  for (int call = 0; call < 50; ++call)
    must(client->ask(node->address(), control::get_status{}, 20s));
  BOOST_TEST(count_of("/proc/self/task") <= threads + 1);
  BOOST_TEST(eventually([&] { return count_of("/proc/self/fd") <= descriptors; }));
  must(client->ask(node->address(), control::get_status{}, 20s));
}

BOOST_AUTO_TEST_CASE(a_link_tries_each_transport_and_address_and_then_backs_off) {
  peer_link link{{{"a", "b"}, {"shm", "tcp"}, 1s, {100ms, 150ms}}};
  time_point now;
  const auto next = [&] {
    const auto attempt = link.advance(now);
    return attempt ? attempt->address + ' ' + attempt->transport : "nothing";
  };
  for (const auto pause : {100ms, 150ms}) {
    BOOST_TEST(next() == "a shm");
    link.on_failed(fail(errc::unreachable, "a is down"), now);
    BOOST_TEST(next() == "b shm");
    link.on_ticket(now);
    now += 1s;
    BOOST_TEST(next() == "b tcp");
    link.on_failed(fail(errc::no_capable_backend, "not offered"), now);
    BOOST_TEST(next() == "nothing");
    BOOST_CHECK(link.next_wakeup() == now + pause);
    for (const auto* words : {"a is down", "shm: the channel did not open", "tcp: not offered"})
      BOOST_TEST(fails(status{link.failure().value_or(error{})}, errc::unreachable, words));
    now += pause;
  }
  BOOST_TEST(next() == "a shm");
  link.on_opened();
  BOOST_CHECK(!link.failure() && link.is_current(7) && !link.is_current(6));
  link.on_failed(fail(errc::unreachable, "the path is dead"), now);
  BOOST_TEST(next() == "a tcp");
  link.on_opened();
  link.on_failed(fail(errc::io, "a glitch"), now);
  now += 100ms;
  BOOST_TEST(next() == "a tcp");
}

BOOST_AUTO_TEST_CASE(a_link_looks_for_a_better_transport_only_if_its_failure_may_pass) {
  time_point now;
  const auto open_after = [&now](errc of_shm, errc of_rdma) {
    peer_link link{{{"a"}, {"shm", "rdma", "tcp"}}};
    for (const auto code : {of_shm, of_rdma}) {
      link.advance(now);
      link.on_ticket(now);
      link.on_failed({code, "no"}, now);
    }
    link.advance(now);
    link.on_opened();
    return link;
  };
  BOOST_CHECK(!open_after(errc::unreachable, errc::no_capable_backend).better(now));
  auto search = open_after(errc::no_capable_backend, errc::unreachable).better(now).value();
  for (const auto pause : {2s, 4s, 8s, 16s, 30s, 30s}) {
    BOOST_CHECK(search.next_wakeup() == (now += pause));
    for (const auto* transport : {"shm", "rdma"}) {
      BOOST_TEST(search.advance(now).value().transport == transport);
      search.on_ticket(now);
      search.on_failed({errc::unreachable, "no"}, now);
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
