#include <support/checks.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log_level.hpp>
#include <towpath/node/cluster/membership.hpp>
#include <towpath/node/cluster/seed_list.hpp>

#include <algorithm>
#include <deque>
#include <random>

namespace towpath::test {
namespace {

/// Nodes named "0", "1" and so on, whose events arrive in a seeded order.
class network {
public:
  network(std::size_t count, std::uint64_t seed) : nodes_(count), random_(seed) {
    set_log_level(log_level::off);
  }

  void start(std::size_t at, const std::set<std::string>& seeds) {
    auto& made = nodes_[at] = {incarnation{random_() | 1U}};
    made.state =
        std::make_unique<membership>(made.id, std::to_string(at), [] { return byte_buffer{}; });
    made.state->set_seeds(seeds, now_);
  }

  void kill(std::size_t at) {
    nodes_[at] = {};
    for (auto& [end, each] : wires_)
      if (each.node == at)
        close(end);
  }

  void freeze(std::size_t at, bool frozen) { nodes_[at].frozen = frozen; }

  void run_for(duration time) {
    for (const auto end = now_ + time; now_ < end; now_ += 10ms)
      for (std::size_t turn = 0; turn < 4 * nodes_.size(); ++turn)
        step(random_() % nodes_.size());
  }

  const membership& operator[](std::size_t at) const { return *nodes_[at].state; }

  /// Whether all that run have one another, each pair on one channel.
  bool is_whole() const {
    const auto runs = [](const node& each) { return each.state && !each.frozen; };
    const std::size_t others = std::ranges::count_if(nodes_, runs) - 1;
    return std::ranges::all_of(nodes_, [&](const node& each) {
      const auto members = runs(each) ? each.state->members() : std::vector<member>{};
      return !runs(each) ||
             (members.size() == others && std::ranges::all_of(members, [&](const member& peer) {
                const auto back = nodes_[std::stoul(peer.address)].state->members();
                return std::ranges::count(back, other_end(peer.link), &member::link) == 1;
              }));
    });
  }

private:
  struct node {
    incarnation id{};
    std::unique_ptr<membership> state;
    bool frozen = false;
    std::deque<std::function<void(membership&)>> inbox;
  };

  struct wire_end {
    std::size_t node;
    incarnation id;
  };

  static channel_id other_end(channel_id end) {
    return channel_id{static_cast<std::uint64_t>(end) ^ 1U};
  }

  void post(channel_id end, std::function<void(membership&)> event) {
    if (const auto [at, id] = wires_.at(end); nodes_[at].id == id)
      nodes_[at].inbox.push_back(std::move(event));
  }

  void close(channel_id end) {
    post(other_end(end), [this, end](membership& peer) {
      peer.on_closed(other_end(end), fail(errc::peer_lost, "closed"), now_);
    });
  }

  void dial(std::size_t from, const std::string& address) {
    auto& state = *nodes_[from].state;
    const auto to = std::stoul(address);
    if (!nodes_[to].state || nodes_[to].frozen)
      return state.on_dialed(address, fail(errc::unreachable, "no answer"), now_);
    if (!state.on_reached(address, nodes_[to].id))
      return;
    const channel_id end{wires_.size() + 2};
    wires_[end] = {from, nodes_[from].id};
    wires_[other_end(end)] = {to, nodes_[to].id};
    state.on_dialed(address, end, now_);
    for (const auto each : {end, other_end(end)})
      post(each, [this, each](membership& side) { side.on_opened(each, now_); });
  }

  void step(std::size_t at) {
    auto& self = nodes_[at];
    if (!self.state || self.frozen)
      return;
    if (!self.inbox.empty()) {
      self.inbox.front()(*self.state);
      self.inbox.pop_front();
    }
    if (now_ >= self.state->next_wakeup())
      self.state->advance(now_);
    const auto effects = self.state->take_effects();
    for (const auto& [end, content] : effects.frames)
      post(other_end(end), [this, to = other_end(end), sent = content](membership& peer) {
        peer.on_frame(to, sent, now_);
      });
    std::ranges::for_each(effects.closes, [this](channel_id end) { close(end); });
    for (const auto& attempt : effects.dials)
      self.inbox.emplace_back(
          [this, at, address = attempt.address](membership&) { dial(at, address); });
  }

  std::vector<node> nodes_;
  std::map<channel_id, wire_end> wires_;
  std::mt19937_64 random_;
  time_point now_;
};

} // namespace

BOOST_AUTO_TEST_SUITE(membership_test)

BOOST_AUTO_TEST_CASE(one_address_is_enough_and_losses_are_noticed_in_time) {
  network nodes{4, 1};
  nodes.start(0, {});
  for (std::size_t at = 1; at < 4; ++at)
    nodes.start(at, {std::to_string(at - 1)});
  nodes.run_for(5s);
  BOOST_CHECK(nodes.is_whole() && nodes[3].has_tried_all());
  nodes.kill(0);
  nodes.run_for(100ms);
  BOOST_CHECK(nodes.is_whole());
  BOOST_TEST(nodes[3].absent().at(0).first == "0");
  nodes.freeze(1, true);
  nodes.run_for(2s);
  BOOST_TEST(nodes[3].members().size() == 2);
  nodes.run_for(1200ms);
  BOOST_CHECK(nodes.is_whole());
  nodes.run_for(11min);
  BOOST_TEST(nodes[3].absent().empty());
  BOOST_TEST(nodes[2].absent().size() == 1);
}

BOOST_AUTO_TEST_CASE(after_any_restarts_and_freezes_every_pair_shares_one_channel) {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    std::mt19937_64 random{seed};
    network nodes{5, seed};
    for (std::size_t at = 0; at < 5; ++at)
      nodes.start(at, {"0", "1"});
    for (int fault = 0; fault < 12; ++fault) {
      const auto at = random() % 5;
      nodes.freeze(at, random() % 2 == 0);
      if (random() % 2 == 0) {
        nodes.kill(at);
        nodes.start(at, {"0", "1"});
      }
      nodes.run_for(random() % 400 * 10ms);
    }
    for (std::size_t at = 0; at < 5; ++at)
      nodes.freeze(at, false);
    nodes.run_for(10s);
    BOOST_REQUIRE_MESSAGE(nodes.is_whole(), "seed " << seed);
  }
}

BOOST_AUTO_TEST_CASE(a_hello_of_an_incompatible_version_is_refused_with_both_named) {
  membership self{incarnation{1}, "here", [] { return byte_buffer{}; }};
  self.set_seeds({"there"}, {});
  self.advance({});
  self.on_dialed("there", channel_id{1}, {});
  wire_writer write;
  write(std::uint16_t{9}, std::uint16_t{8});
  self.on_frame(channel_id{1}, {frame_kind::notice, 1, write.take()}, {});
  BOOST_CHECK(self.members().empty());
  BOOST_TEST(self.absent().at(0).second.find("versions 9 and 1") != std::string::npos);
  must(check_peer_version(2, 1));
}

BOOST_AUTO_TEST_CASE(the_seeds_follow_their_names_and_outlast_a_failed_look_up) {
  using addresses = std::vector<host_port>;
  seed_list seeds{{"10.0.0.1:1", "a:1", "b:1"}, false};
  time_point now{};
  BOOST_TEST(seeds.take_due(now).size() == 2);
  seeds.on_resolved({"a", 1}, addresses{{"10.0.0.1", 1}, {"10.0.0.2", 1}, {"fd00::2", 1}}, now);
  BOOST_CHECK(!seeds.has_tried_all() && seeds.next_wakeup() == never);
  seeds.on_resolved({"b", 1}, addresses{{"fd00::3", 1}}, now);
  const std::set<std::string> all{"10.0.0.1:1", "10.0.0.2:1", "[fd00::3]:1", "a:1", "b:1"};
  BOOST_CHECK(seeds.has_tried_all() && seeds.addresses() == all && seeds.take_due(now).empty());
  for (const auto* name : {"a", "b", "a"}) {
    const auto due = seeds.take_due(now = seeds.next_wakeup());
    BOOST_REQUIRE(due.size() == 1 && due[0].host == name);
    BOOST_CHECK(seeds.on_resolved(due[0], fail(errc::timeout, "no answer"), now).empty());
  }
  BOOST_CHECK(seeds.addresses() == all);
  BOOST_CHECK(seeds.on_resolved({"a", 1}, addresses{{"10.0.0.4", 1}}, now) ==
              std::vector<std::string>{"10.0.0.2:1"});
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
