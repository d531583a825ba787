#include <towpath/node/cluster/cluster_service.hpp>

#include <towpath/actors/membership.hpp>
#include <towpath/actors/service_actor.hpp>
#include <towpath/control/control_client.hpp>
#include <towpath/control/control_protocol.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/node/cluster/expert_agent.hpp>
#include <towpath/node/cluster/member_calls.hpp>
#include <towpath/node/config/tier_list.hpp>
#include <towpath/transports/tcp/tcp_transport.hpp>

namespace towpath {
namespace {

struct node_reached {
  std::string address;
  result<control::peer_ticket> answer;
};

struct etcd_seen {
  std::optional<etcd_view> view;
};

} // namespace
} // namespace towpath

TOWPATH_LOCAL_MESSAGE(node_reached)
TOWPATH_LOCAL_MESSAGE(etcd_seen)

namespace towpath {

struct prepared_cluster::parts {
  node_config config;
  network_identity network;
  incarnation self{};
  join_target target;
  std::shared_ptr<transport> path;
  std::string purge_file;
  purge_log purges;
};

namespace {

using namespace std::chrono_literals;
using stage = life_cycle::stage;

enum class topic : std::uint64_t {
  directory = membership::first_service_topic,
  call,
  answer,
  purges,
  host_report,
};

constexpr unsigned dial_threads = 16;
constexpr duration longest_dial = 2s;
constexpr duration longest_joining = 5s;
constexpr duration placing_interval = 500ms;
constexpr duration pause_after_failed_load = 10s;

using cluster_interface = cluster_actor::extend<msg::event<node_reached>, msg::event<etcd_seen>,
                                                msg::event<msg::drain>, msg::event<msg::wakeup>>;

class cluster final : public service_actor<cluster_interface> {
public:
  cluster(caf::actor_config& config, std::shared_ptr<prepared_cluster::parts> parts,
          transport_actor io, cluster_neighbours neighbours)
      : service_actor(config, "membership"), parts_(std::move(parts)), io_(std::move(io)),
        node_(std::move(neighbours)),
        members_(parts_->self, parts_->network.address, [this] { return greeting(); }) {
    if (const auto& settings = parts_->config.experts; node_.experts.host)
      experts_.emplace(node_.experts.model, node_.experts.expert_bytes, parts_->network.address,
                       settings.memory, settings.replicas);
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
        [this](msg::send_to_leader& order) { tell(topic::directory, std::move(order.content)); },
        [this](const msg::note_purge& note) {
          if (!parts_->purges.merge({&note.record, 1}).empty())
            save_purges();
          if (note.publish)
            publish_purges();
        },
        [this](const msg::ask_members& question) { return ask_all(question); },
        [this](const node_reached& event) { open_channel(event); },
        [this](const etcd_seen& event) { on_etcd(event.view); },
        [this](msg::drain) {
          if (experts_)
            experts_->placer().begin_drain();
          else
            node_.life->reach(stage::handed_over);
          place_at_ = now();
          settle();
        },
        [this](msg::wakeup) { settle(); },
    };
  }

  void on_exit() override {
    node_.life->reach(stage::stopping);
    etcd_ = nullptr;
    dialer_ = saver_ = nullptr;
    io_ = nullptr;
    node_ = {};
    calls_ = {};
    parts_ = nullptr;
  }

private:
  cluster_interface handle() { return caf::actor_cast<cluster_interface>(this); }

  void begin() {
    joined_by_ = now() + longest_joining;
    // It may have stopped between keeping a purge and erasing its blocks.
    if (!parts_->purges.records().empty())
      send(node_.leader, msg::catch_up{parts_->purges.records()});
    members_.set_seeds(parts_->target.nodes, now());
    if (const auto& etcd = parts_->target.etcd)
      etcd_ = etcd_registry::start(*etcd, parts_->network.address,
                                   [self = handle()](std::optional<etcd_view> view) {
                                     caf::anon_send(self, etcd_seen{std::move(view)});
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
    for (const auto& address : effects.dials)
      dial(address);
    // The leader purges before it tells anyone what it holds.
    for (const auto& each : effects.greetings)
      on_greeting(each);
    if (effects.members_changed)
      on_members_changed();
    if (joined_by_ != never &&
        (now() >= joined_by_ || (!awaits_etcd_ && members_.has_tried_all()))) {
      joined_by_ = never;
      node_.life->reach(experts_ ? stage::loading : stage::ready);
      place_at_ = now();
    }
    if (now() >= place_at_)
      place_experts();
    wake_by(std::min({members_.next_wakeup(), joined_by_, place_at_, calls_.advance(now())}));
  }

  void dial(const std::string& address) {
    const auto& network = parts_->network;
    dialer_->post([self = handle(), address,
                   keys = control_credentials{network.credentials_folder, network.credentials}] {
      const auto body =
          call_node(address, keys, control::join_verb, steady_clock::now() + longest_dial,
                    control::encode_versions({peer_version, oldest_peer_version}));
      caf::anon_send(
          self, node_reached{address, body ? control::decode_peer_ticket(*body) : body.error()});
    });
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
    const auto members = members_.members();
    send(node_.leader, msg::members_changed{caf::actor_cast<cluster_actor>(this), members});
    calls_.set_members(members);
    if (!experts_)
      return;
    experts_->set_members(members);
    send(node_.experts.host, msg::set_expert_peers{experts_->addresses()});
    place_at_ = joined_by_ == never ? now() : never;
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

  void deliver(topic about, peer_message message) {
    if (about == topic::directory)
      send(node_.leader, msg::from_leader{std::move(message)});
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
    write(parts_->purges.encode(), experts_ ? experts_->report() : byte_buffer{});
    return write.take();
  }

  void on_greeting(const peer_message& received) {
    byte_buffer purges;
    byte_buffer report;
    wire_reader{received.payload}(purges, report);
    catch_up(purges);
    deliver(topic::host_report, {received.link, std::move(report)});
  }

  caf::typed_response_promise<member_answers> ask_all(const msg::ask_members& question) {
    auto reply = make_response_promise<caf::typed_response_promise<member_answers>>();
    tell_all(topic::call,
             calls_.begin(question.verb, question.body, members_.members(), {{}, members_.absent()},
                          deadline_after(now(), question.timeout),
                          [reply](member_answers all) mutable { reply.deliver(std::move(all)); }));
    settle();
    return reply;
  }

  void serve_call(const peer_message& received) {
    const auto wanted = member_calls::decode_call(received.payload);
    if (const auto gateway = node_.gateway())
      request(gateway, caf::infinite,
              msg::control_request{control::version, wanted.verb, wanted.body})
          .then(
              [this, number = wanted.number,
               link = received.link](const msg::control_reply& answer) {
                tell(topic::answer,
                     {link, member_calls::encode_answer(number, answer.code, answer.body)});
              },
              [](const caf::error&) {});
  }

  /// Returns whether we know of purges that these lack.
  bool catch_up(std::span<const std::byte> encoded) {
    auto theirs = purge_log::decode(encoded);
    if (!theirs) {
      log(log_level::warning, "{}", theirs.error().message);
      return false;
    }
    if (auto missed = parts_->purges.merge(theirs->records()); !missed.empty()) {
      send(node_.leader, msg::catch_up{std::move(missed)});
      save_purges();
      tell_all(topic::purges, parts_->purges.encode());
    }
    return !theirs->merge(parts_->purges.records()).empty();
  }

  void save_purges() {
    if (!parts_->purge_file.empty())
      saver_->post([purges = parts_->purges, path = parts_->purge_file] {
        if (const auto saved = purges.save(path); !saved)
          log(log_level::warning, "{}", saved.error().message);
      });
  }

  void publish_purges() {
    const auto encoded = parts_->purges.encode();
    // For a member that joined while the others were asked.
    tell_all(topic::purges, encoded);
    if (etcd_)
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
    place_at_ = never;
    if (!experts_ || std::exchange(measuring_, true))
      return;
    request(node_.experts.host, caf::infinite, msg::get_expert_stats{})
        .then(
            [this](const expert_stats& stats) {
              measuring_ = false;
              experts_->measure(stats, now());
              if (!changing_)
                change_experts(experts_->step(now()));
              tell_all(topic::host_report, experts_->report());
              if (!members_.members().empty() || experts_->placer().report().takes_experts())
                place_at_ = std::min(place_at_, now() + placing_interval);
              settle();
            },
            [](const caf::error&) {});
  }

  void change_experts(expert_agent::change next) {
    if (experts_->placer().report().draining != 0 && experts_->placer().is_handed_over())
      node_.life->reach(stage::handed_over);
    if (next.experts.empty() || (next.load && now() < may_load_at_))
      return node_.life->reach(stage::ready);
    if (!next.load)
      log(log_level::info, "unloading {} experts that other hosts have", next.experts.size());
    changing_ = true;
    request(node_.experts.host, caf::infinite,
            msg::change_experts{.load = next.load, .exactly = std::move(next.experts)})
        .then(
            [this](const msg::experts_changed& done) {
              changing_ = false;
              if (!done.count) {
                log(log_level::error, "cannot load experts: {}", done.count.error().message);
                may_load_at_ = now() + pause_after_failed_load;
              }
              place_at_ = now();
              settle();
            },
            [](const caf::error&) {});
  }

  std::shared_ptr<prepared_cluster::parts> parts_;
  transport_actor io_;
  cluster_neighbours node_;
  membership members_;
  std::shared_ptr<executor> dialer_ = make_thread_executor(dial_threads);
  std::shared_ptr<executor> saver_ = make_thread_executor();
  std::unique_ptr<etcd_registry> etcd_;
  bool awaits_etcd_ = false;
  /// `never` once it has joined.
  time_point joined_by_;
  member_calls calls_;

  std::optional<expert_agent> experts_;
  time_point place_at_ = never;
  time_point may_load_at_;
  bool measuring_ = false;
  bool changing_ = false;
};

} // namespace

void cluster_service::begin_drain() const {
  caf::anon_send(caf::actor_cast<cluster_interface>(actor), msg::drain{});
}

result<prepared_cluster> prepared_cluster::create(const node_config& config,
                                                  const network_identity& network,
                                                  incarnation self) {
  constexpr std::size_t max_members = 1024;
  TOWPATH_TRY(target, parse_join(config.cluster));
  if (target.etcd)
    TOWPATH_CHECK(etcd_registry::check(*target.etcd));
  const auto folder = state_folder_of(config);
  const auto purge_file = folder.empty() ? "" : folder + "/towpath.purges";
  TOWPATH_TRY(purges, purge_log::load(purge_file));
  TOWPATH_TRY(path, tcp::make_tcp_transport({.listen = true,
                                             .max_peers = max_members,
                                             .listen_host = network.listen_host,
                                             .credentials = network.credentials,
                                             .require_tls = true}));
  prepared_cluster made;
  made.parts_ = std::make_shared<parts>(
      parts{config, network, self, std::move(target), path, purge_file, std::move(purges)});
  return made;
}

cluster_service prepared_cluster::spawn(caf::actor_system& system,
                                        cluster_neighbours neighbours) && {
  auto io = spawn_io_actor(system, std::move(parts_->path), make_thread_executor(),
                           event_delivery::inline_on_poller);
  return {system.spawn<cluster>(std::move(parts_), io, std::move(neighbours)), io};
}

} // namespace towpath
