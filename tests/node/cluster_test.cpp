#include <support/checks.hpp>
#include <support/variant.hpp>

#include <towpath/control/control_client.hpp>
#include <towpath/core/checksum.hpp>
#include <towpath/node/cluster/join_target.hpp>
#include <towpath/node/cluster/purge_log.hpp>
#include <towpath/node/server.hpp>

namespace towpath::test {
namespace {

purge_record purge_at(std::int64_t time, purge_filter filter) {
  return {std::move(filter), wall_time{std::chrono::milliseconds{time}}};
}

constexpr wall_time today{std::chrono::days{20'000}};

std::vector<purge_record> many_purges(int count, int length) {
  std::vector<purge_record> purges;
  for (int time = 1; time <= count; ++time)
    purges.push_back(purge_at(time, {{}, std::to_string(time) + std::string(length, 't')}));
  return purges;
}

purge_log log_of(std::span<const purge_record> purges) {
  purge_log log;
  for (const auto& each : purges)
    log.add(each, each.made_at);
  return log;
}

purge_log sent(const purge_log& log) {
  return must(purge_log::decode(log.encode()));
}

bool takes_everything(const std::vector<purge_record>& purges) {
  return std::ranges::count(purges, purge_filter{}, &purge_record::filter) != 0;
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
  const std::vector early{purge_at(5, {"m", "\xff"}), purge_at(6, {{}, ""})};
  auto log = log_of(early);
  BOOST_CHECK(!log.add(early[0], today) && sent(log).records() == early);
  log.add(purge_at(7, {"m"}), today);
  BOOST_CHECK((log.records() == std::vector{early[1], purge_at(7, {"m"})}));

  auto bytes = log.encode();
  bytes[14] ^= std::byte{1};
  BOOST_TEST(fails(purge_log::decode(bytes), errc::io, "damaged"));
  bytes[4] = std::byte{2};
  BOOST_TEST(fails(purge_log::decode(bytes), errc::protocol, "format 2"));
}

BOOST_AUTO_TEST_CASE(a_full_log_costs_only_the_nodes_that_missed_what_it_has_forgotten) {
  for (const auto& [count, length] : {std::pair{600, 1000}, std::pair{4200, 1}}) {
    const auto purges = many_purges(count, length);
    const auto full = sent(log_of(purges));
    const auto forgotten = static_cast<std::size_t>(count) - (full.records().size() - 1);
    BOOST_REQUIRE(forgotten > 50 && !takes_everything(full.to_repeat()));
    for (const auto known : {std::size_t{1}, forgotten - 1, forgotten, purges.size() - 1}) {
      auto log = log_of(std::span{purges}.first(known));
      const auto missed = log.merge(full, today);
      BOOST_CHECK_EQUAL(takes_everything(missed.fresh), known < forgotten);
      BOOST_CHECK(!missed.unknown_until && log.covers(full) && log.merge(full, today).empty());
      auto member = full;
      BOOST_CHECK(member.merge(sent(log), today).empty());
    }
    const auto of_a_new_node = purge_log{}.merge(full, today);
    BOOST_CHECK(of_a_new_node.unknown_until && !takes_everything(of_a_new_node.fresh));
  }
}

BOOST_AUTO_TEST_CASE(a_list_of_the_first_release_is_repeated_unless_it_has_overflowed) {
  for (const int count : {3, 4095}) {
    wire_writer write;
    write(std::uint32_t{0x67705754}, std::uint32_t{1}, static_cast<std::uint32_t>(count + 1));
    write(std::int64_t{0}, std::uint32_t{0}, std::uint32_t{0});
    for (const auto& [filter, made_at] : many_purges(count, 1))
      write(made_at.time_since_epoch().count(), std::uint32_t{0}, std::vector{*filter.tenant});
    auto bytes = write.take();
    const auto checksum = checksum_of(bytes);
    std::ranges::copy(std::as_bytes(std::span{&checksum, 1}), std::back_inserter(bytes));
    const auto log = must(purge_log::decode(bytes));
    BOOST_CHECK_EQUAL(log.records().size(), count + 1U);
    BOOST_CHECK_EQUAL(takes_everything(log.to_repeat()), count == 3);
  }
}

BOOST_AUTO_TEST_CASE(a_missed_purge_is_applied_by_the_own_clock_whatever_the_senders_shows) {
  for (const auto error : {-24h, 0h, 24h}) {
    purge_log sender;
    sender.add(sender.stamp({"m"}, today + error), today + error);
    const auto list = must(purge_log::decode(sender.encode(today + error + 10min)));
    BOOST_CHECK(purge_log{}.merge(list, today + 10min).fresh.at(0).made_at == today);
  }
}

BOOST_AUTO_TEST_CASE(a_purge_from_the_future_is_not_repeated_and_hides_no_later_one) {
  purge_log log;
  log.add(log.stamp({"m"}, today + 24h), today + 24h);
  auto away = log;
  BOOST_CHECK(log.distrust(today, today) && sent(log).to_repeat().empty());
  BOOST_CHECK(log.add(log.stamp({"m"}, today + 1h), today + 1h));
  BOOST_CHECK(away.merge(sent(log), today + 2h).fresh.at(0).made_at == today + 1h);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
