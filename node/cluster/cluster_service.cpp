#include <towpath/node/cluster/cluster_service.hpp>

#include <towpath/actors/actor_mailbox.hpp>
#include <towpath/actors/service_actor.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/node/cluster/etcd_registry.hpp>
#include <towpath/node/cluster/expert_agent.hpp>
#include <towpath/node/cluster/member_calls.hpp>
#include <towpath/node/cluster/membership.hpp>
#include <towpath/node/cluster/seed_list.hpp>
#include <towpath/node/config/tier_list.hpp>

namespace towpath {
namespace {

struct node_reached {
  std::string address;
  result<control::peer_ticket> answer;
};

struct member_checked {
  member asked;
  result<incarnation> found;
};

struct name_resolved {
  host_port name;
  result<std::vector<host_port>> found;
};

struct call_served {
  peer_message answer;
};

struct purges_saved {
  std::uint64_t number = 0;
  status outcome;
};

struct etcd_seen {
  std::optional<etcd_view> view;
};

} // namespace
} // namespace towpath

TOWPATH_LOCAL_MESSAGE(node_reached)
TOWPATH_LOCAL_MESSAGE(member_checked)
TOWPATH_LOCAL_MESSAGE(name_resolved)
TOWPATH_LOCAL_MESSAGE(call_served)
TOWPATH_LOCAL_MESSAGE(purges_saved)
TOWPATH_LOCAL_MESSAGE(etcd_seen)

namespace towpath {
namespace {

using namespace std::chrono_literals;
using stage = life_cycle::stage;

enum class topic : std::uint64_t {
  directory = membership::first_service_topic,
  call,
  answer,
  purges,
  host_report,
  placement,
};

constexpr duration longest_joining = 5s;
constexpr duration check_timeout = 3s;
constexpr unsigned parallel_look_ups = 4;

// Each change of members makes the leader write to all of them. When many nodes start at once, it
// therefore hears of changes at most this often.
constexpr duration change_interval = 20ms;

using cluster_interface =
    cluster_actor::extend<msg::event<node_reached>, msg::event<member_checked>,
                          msg::event<name_resolved>, msg::event<call_served>, msg::event<etcd_seen>,
                          msg::event<msg::drain>, msg::event<purges_saved>,
                          msg::event<msg::wakeup>>;

class cluster final : public service_actor<cluster_interface> {
public:
  cluster(caf::actor_config& config, std::shared_ptr<prepared_cluster> parts, transport_actor io,
          cluster_neighbours neighbours)
      : service_actor(config, "membership"), parts_(std::move(parts)), io_(std::move(io)),
        node_(std::move(neighbours)),
        members_(world().id, world().network->address, [this] { return greeting(); }),
        seeds_(world().resolve ? parts_->target.nodes : std::set<std::string>{},
               world().network->address.starts_with('[')) {
    if (node_.experts.host)
      experts_.emplace(node_.experts.model, node_.experts.expert_bytes, world().network->address,
                       parts_->experts.memory, parts_->experts.replicas);
  }

  behavior_type make_behavior() override {
    begin();
    return {
        [this](const msg::channel_opened& event) {
          members_.on_opened(event.channel, now());
          settle();
        },
        [this](msg::frame_received& event) {
          if (members_.on_frame(event.channel, event.content, now()))
            deliver(topic{event.content.call}, {event.channel, std::move(event.content.payload)});
          settle();
        },
        // Members send only notices.
        [](const msg::frame_refused&) {},
        [this](const msg::channel_closed& event) {
          members_.on_closed(event.channel, event.reason, now());
          settle();
        },
        [this](msg::send_to_leader& order) {
          tell(order.topic == leader_topic::directory ? topic::directory : topic::placement,
               std::move(order.content));
        },
        [this](const msg::stamp_purge& asked) {
          return msg::purge_stamped{parts_->purges.stamp(asked.filter)};
        },
        [this](msg::publish_purges) { publish_purges(); },
        [this](const msg::note_purge& note) { return keep_purge(note); },
        [this](const msg::clock_set_back& event) { parts_->purges.on_clock_set_back(event.step); },
        [this](const msg::ask_members& question) { return ask_all(question); },
        [this](const node_reached& event) { open_channel(event); },
        [this](const member_checked& event) {
          members_.on_checked(event.asked, event.found, now());
        },
        [this](const name_resolved& event) { on_resolved(event); },
        [this](call_served& event) { tell(topic::answer, std::move(event.answer)); },
        [this](const etcd_seen& event) { on_etcd(event.view); },
        [this](msg::drain) {
          if (experts_)
            experts_->begin_drain(now());
          else
            world().life->reach(stage::handed_over);
          settle();
        },
        [this](const purges_saved& event) {
          unsaved_.extract(event.number).mapped().deliver(msg::purge_noted{event.outcome});
        },
        [this](msg::wakeup) { settle(); },
    };
  }

  void on_exit() override {
    world().life->reach(stage::stopping);
    etcd_ = nullptr;
    *stopped_ = true;
    resolver_ = nullptr;
    mailbox_->close();
    io_ = nullptr;
    node_ = {};
    calls_ = {};
    unsaved_.clear();
    parts_ = nullptr;
  }

private:
  const node_environment& world() const { return parts_->world; }

  void begin() {
    mailbox_->open(ctrl());
    joined_by_ = now() + longest_joining;
    // It may have stopped between keeping a purge and erasing its blocks.
    send(node_.leader, msg::catch_up{caf::actor_cast<cluster_actor>(this), parts_->purges.start()});
    members_.set_seeds(parts_->target.nodes, now());
    if (const auto& etcd = parts_->target.etcd)
      etcd_ = etcd_registry::start(*etcd, world().network->address,
                                   [mailbox = mailbox_](std::optional<etcd_view> view) {
                                     mailbox->post(etcd_seen{std::move(view)});
                                   });
    awaits_etcd_ = etcd_ != nullptr;
    settle();
  }

  void settle() {
    members_.advance(now());
    auto effects = members_.take_effects();
    for (auto& [channel, content] : effects.frames)
      send(io_, msg::send_frame{channel, std::move(content)});
    for (const auto channel : effects.closes)
      send(io_, msg::close_channel{channel});
    for (const auto& attempt : effects.dials)
      dial(attempt);
    // Only on a real network can an address lead elsewhere.
    if (world().resolve)
      for (const auto& each : effects.checks)
        check(each);
    for (const auto& name : seeds_.take_due(now()))
      look_up(name);
    // The leader purges before it tells anyone what it holds.
    for (const auto& each : effects.greetings)
      on_greeting(each);
    has_changes_ = has_changes_ || effects.members_changed;
    const bool has_joined = joined_by_ != never &&
                            (now() >= joined_by_ ||
                             (!awaits_etcd_ && seeds_.has_tried_all() && members_.has_tried_all()));
    if (has_changes_ && (has_joined || now() >= next_change_at_))
      on_members_changed();
    if (has_joined) {
      joined_by_ = never;
      world().life->reach(experts_ ? stage::loading : stage::ready);
      if (experts_)
        experts_->start(now());
    }
    if (experts_ && experts_->should_measure(now()))
      place_experts();
    wake_by(std::min({members_.next_wakeup(), seeds_.next_wakeup(), joined_by_,
                      calls_.advance(now()), has_changes_ ? next_change_at_ : never,
                      experts_ ? experts_->next_wakeup() : never}));
  }

  void dial(const link_attempt& attempt) {
    world().network->control->ask(
        attempt.address, control::join{peer_version, oldest_peer_version}, attempt.timeout,
        [mailbox = mailbox_, address = attempt.address](result<control::peer_ticket> answer) {
          mailbox->post(node_reached{address, std::move(answer)});
        });
  }

  void check(const member& asked) {
    world().network->control->ask(
        asked.address, control::join{peer_version, oldest_peer_version}, check_timeout,
        [mailbox = mailbox_, asked](const result<control::peer_ticket>& answer) {
          mailbox->post(
              member_checked{asked, answer ? result<incarnation>{answer->id} : answer.error()});
        });
  }

  void look_up(const host_port& name) {
    if (!resolver_)
      resolver_ = world().make_executor(parallel_look_ups);
    resolver_->post([mailbox = mailbox_, resolve = world().resolve, stopped = stopped_, name] {
      if (!*stopped)
        mailbox->post(name_resolved{name, resolve(name, [&] { return stopped->load(); })});
    });
  }

  void on_resolved(const name_resolved& event) {
    const auto gone = seeds_.on_resolved(event.name, event.found, now());
    members_.set_seeds(seeds_.addresses(), now());
    for (const auto& address : gone)
      members_.withdraw(address);
    settle();
  }

  void open_channel(const node_reached& event) {
    const auto on_dialed = [this, address = event.address](const msg::dialed& made) {
      members_.on_dialed(address, made.channel, now());
      settle();
    };
    if (!event.answer)
      return on_dialed({event.answer.error()});
    if (!members_.on_reached(event.address, event.answer->id))
      return settle();
    auto ticket = event.answer->ticket;
    point_at(event.address, ticket);
    request(io_, caf::infinite, msg::dial{ticket, caf::actor_cast<transport_user>(this)})
        .await(on_dialed, [](const caf::error&) {});
  }

  void on_members_changed() {
    has_changes_ = false;
    next_change_at_ = now() + change_interval;
    const auto members = members_.members();
    send(node_.leader, msg::members_changed{caf::actor_cast<cluster_actor>(this), members});
    for (auto& message : std::exchange(for_leader_, {}))
      send(node_.leader, std::move(message));
    calls_.set_members(members);
    if (!experts_)
      return;
    experts_->set_members(members, now());
    send(node_.experts.host, msg::set_expert_peers{experts_->addresses()});
  }

  void tell(topic about, peer_message message) {
    send(io_, msg::send_frame{message.link,
                              {frame_kind::notice, static_cast<std::uint64_t>(about),
                               std::move(message.payload)}});
  }

  void tell_all(topic about, const byte_buffer& payload) {
    for (const auto& each : members_.members())
      tell(about, {each.link, payload});
  }

  void pass_to_leader(msg::from_leader message) {
    if (has_changes_)
      for_leader_.push_back(std::move(message));
    else
      send(node_.leader, std::move(message));
  }

  void deliver(topic about, peer_message message) {
    if (about == topic::directory)
      pass_to_leader({leader_topic::directory, std::move(message)});
    else if (about == topic::placement)
      pass_to_leader({leader_topic::placement, std::move(message)});
    else if (about == topic::call)
      serve_call(message);
    else if (about == topic::answer)
      calls_.on_answer(message);
    else if (about == topic::purges)
      catch_up(message.payload);
    else if (about == topic::host_report && experts_)
      experts_->on_report(message);
  }

  byte_buffer greeting() const {
    wire_writer write;
    write(parts_->purges.for_members(), experts_ ? experts_->report() : byte_buffer{});
    return write.take();
  }

  void on_greeting(const peer_message& received) {
    byte_buffer theirs;
    byte_buffer report;
    wire_reader{received.payload}(theirs, report);
    catch_up(theirs);
    deliver(topic::host_report, {received.link, std::move(report)});
  }

  caf::typed_response_promise<member_answers> ask_all(const msg::ask_members& asked) {
    auto reply = make_response_promise<caf::typed_response_promise<member_answers>>();
    tell_all(topic::call,
             calls_.begin(asked.question, members_.members(), {{}, members_.absent()},
                          deadline_after(now(), asked.timeout),
                          [reply](member_answers all) mutable { reply.deliver(std::move(all)); }));
    settle();
    return reply;
  }

  void serve_call(const peer_message& received) {
    member_calls::serve(received.payload, node_.gateway,
                        [mailbox = mailbox_, link = received.link](byte_buffer answer) {
                          mailbox->post(call_served{{link, std::move(answer)}});
                        });
  }

  caf::typed_response_promise<msg::purge_noted> keep_purge(const msg::note_purge& note) {
    const auto number = ++last_save_;
    parts_->purges.add(note.record, note.begun_at, [mailbox = mailbox_, number](status outcome) {
      mailbox->post(purges_saved{number, std::move(outcome)});
    });
    return unsaved_[number] =
               make_response_promise<caf::typed_response_promise<msg::purge_noted>>();
  }

  /// Returns whether we know of purges that these lack.
  bool catch_up(std::span<const std::byte> encoded) {
    auto [missed, knows_more] = parts_->purges.catch_up(encoded);
    if (!missed.empty()) {
      send(node_.leader, msg::catch_up{caf::actor_cast<cluster_actor>(this), std::move(missed)});
      tell_all(topic::purges, parts_->purges.for_members());
    }
    return knows_more;
  }

  void publish_purges() {
    // For a member that joined while the others were asked.
    tell_all(topic::purges, parts_->purges.for_members());
    if (!etcd_)
      return;
    const auto encoded = parts_->purges.for_etcd();
    etcd_->publish_purges({reinterpret_cast<const char*>(encoded.data()), encoded.size()});
  }

  void on_etcd(const std::optional<etcd_view>& view) {
    awaits_etcd_ = false;
    if (view && catch_up(std::as_bytes(std::span{view->purges})))
      publish_purges();
    if (view)
      members_.set_seeds(view->addresses, now());
    settle();
  }

  void place_experts() {
    request(node_.experts.host, caf::infinite, msg::get_expert_stats{})
        .then(
            [this](const expert_stats& stats) {
              if (auto next = experts_->on_measured(stats, now()))
                change_experts(std::move(*next));
              world().life->reach(experts_->stage());
              tell_all(topic::host_report, experts_->report());
              settle();
            },
            [](const caf::error&) {});
  }

  void change_experts(expert_agent::change next) {
    request(node_.experts.host, caf::infinite,
            msg::change_experts{.load = next.load, .exactly = std::move(next.experts)})
        .then(
            [this](const msg::experts_changed& done) {
              experts_->on_changed(done.count, now());
              settle();
            },
            [](const caf::error&) {});
  }

  std::shared_ptr<prepared_cluster> parts_;
  transport_actor io_;
  cluster_neighbours node_;
  membership members_;
  seed_list seeds_;
  std::shared_ptr<executor> resolver_;
  std::shared_ptr<std::atomic<bool>> stopped_ = std::make_shared<std::atomic<bool>>(false);
  bool has_changes_ = false;
  time_point next_change_at_;
  /// What members' leaders have said since a change that ours has yet to hear of.
  std::vector<msg::from_leader> for_leader_;
  std::shared_ptr<actor_mailbox> mailbox_ = std::make_shared<actor_mailbox>();
  std::unique_ptr<etcd_registry> etcd_;
  bool awaits_etcd_ = false;
  /// `never` once it has joined.
  time_point joined_by_;
  member_calls calls_;
  /// The purges that wait for the list to be saved.
  std::map<std::uint64_t, caf::typed_response_promise<msg::purge_noted>> unsaved_;
  std::uint64_t last_save_ = 0;

  std::optional<expert_agent> experts_;
};

} // namespace

void cluster_service::begin_drain() const {
  caf::anon_send(caf::actor_cast<cluster_interface>(actor), msg::drain{});
}

result<prepared_cluster> prepared_cluster::create(const node_config& config,
                                                  const node_environment& world) {
  constexpr std::size_t max_members = 1024;
  TOWPATH_TRY(target, parse_join(config.cluster));
  if (target.etcd)
    TOWPATH_CHECK(etcd_registry::check(*target.etcd));
  TOWPATH_TRY(purge_files, state_folders_of(config));
  for (auto& each : purge_files)
    each += "/towpath.purges";
  TOWPATH_TRY(purges, purge_keeper::open(std::move(purge_files), world.purges,
                                         world.make_executor(1), world.wall_clock));
  TOWPATH_TRY(path, world.make_member_transport(
                        {.listen = true,
                         .max_peers = max_members,
                         .listen_host = world.network->listen_host,
                         .credentials = world.network->credentials,
                         .require_tls = true,
                         .listen_port = data_port_of(config, data_service::members, "tcp")}));
  return prepared_cluster{config.experts, world, std::move(target), path, std::move(purges)};
}

cluster_service prepared_cluster::spawn(caf::actor_system& system,
                                        cluster_neighbours neighbours) && {
  auto io = spawn_io_actor(system, std::move(path), nullptr, world.delivery);
  auto parts = std::make_shared<prepared_cluster>(std::move(*this));
  return {system.spawn<cluster>(std::move(parts), io, std::move(neighbours)), io};
}

} // namespace towpath
