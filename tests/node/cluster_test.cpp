#include <support/checks.hpp>
#include <support/variant.hpp>

#include <towpath/control/control_client.hpp>
#include <towpath/node/cluster/join_target.hpp>
#include <towpath/node/cluster/purge_log.hpp>
#include <towpath/node/server.hpp>

namespace towpath::test {
namespace {

purge_record purge_at(std::int64_t time, purge_filter filter) {
  return {std::move(filter), wall_time{std::chrono::milliseconds{time}}};
}

} // namespace

BOOST_AUTO_TEST_SUITE(cluster_test)

BOOST_AUTO_TEST_CASE(a_peer_is_refused_only_if_it_cannot_speak_our_version) {
  const auto node = must(
      server::start({.listen = "127.0.0.1:0", .memory = 4096, .credentials = test_credentials()},
                    server::reach::control_port));
  const auto client = make_control_client({test_credentials()});
  BOOST_TEST(fails(client->ask(node->address(), control::join{3, 2}, 20s), errc::protocol,
                   "versions 3 and 1"));
  BOOST_TEST(must(client->ask(node->address(), control::join{2, 1}, 20s))
                 .ticket.address.starts_with("tls:"));
}

BOOST_AUTO_TEST_CASE(join_takes_nodes_or_etcd_as_people_write_them) {
  BOOST_CHECK((must(parse_join({" b:2 , a:1,"})).nodes == std::set<std::string>{"a:1", "b:2"}));
  const auto plain = *must(parse_join({"etcd://a:1,etcd://b:2"})).etcd;
  BOOST_CHECK((plain.endpoints == std::vector<std::string>{"http://a:1", "http://b:2"}));
  BOOST_TEST(plain.prefix == "/towpath/");
  const auto secure =
      *must(parse_join({.join = "ETCD://[::1]:1/team/a", .etcd_ca = "ca.pem"})).etcd;
  BOOST_TEST(secure.endpoints.at(0) == "https://[::1]:1");
  BOOST_TEST(secure.prefix == "/team/a/");
  for (const auto* wrong : {"a", "a:0", ",", "http://a:1", "etcd://", "etcd://user:secret@a:1"}) {
    const auto refused = parse_join({wrong});
    BOOST_TEST(fails(refused, errc::invalid_argument));
    BOOST_TEST(refused.error().message.find("secret") == std::string::npos);
  }
}

BOOST_AUTO_TEST_CASE(a_log_keeps_only_the_purges_that_no_other_covers) {
  purge_log log;
  const std::vector early{purge_at(5, {"m", "\xff"}), purge_at(6, {{}, ""})};
  BOOST_CHECK(log.merge(early) == early && log.merge(early).empty());
  BOOST_CHECK(must(purge_log::decode(log.encode())).records() == early);
  log.merge(std::array{purge_at(7, {"m"})});
  BOOST_CHECK((log.records() == std::vector{early[1], purge_at(7, {"m"})}));

  auto bytes = log.encode();
  bytes[14] ^= std::byte{1};
  BOOST_TEST(fails(purge_log::decode(bytes), errc::io, "damaged"));
  bytes[4] = std::byte{2};
  BOOST_TEST(fails(purge_log::decode(bytes), errc::protocol, "format 2"));
}

BOOST_AUTO_TEST_CASE(a_full_log_forgets_no_purge) {
  std::vector<purge_record> purges;
  for (std::int64_t time = 0; time < 600; ++time)
    purges.push_back(purge_at(time, {{}, std::to_string(time) + std::string(1000, 't')}));
  purge_log log;
  log.merge(purges);
  BOOST_TEST(log.records().size() < 550);
  BOOST_CHECK(log.records()[0].filter == purge_filter{} && log.records().back() == purges.back());
  BOOST_CHECK(log.merge(purges).empty());
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
