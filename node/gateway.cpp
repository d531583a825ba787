#include <towpath/node/gateway.hpp>

#include <towpath/actors/membership.hpp>
#include <towpath/actors/service_actor.hpp>
#include <towpath/control/control_protocol.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <algorithm>

namespace towpath {
namespace {

using namespace std::chrono_literals;

// A member that takes longer is shown as silent.
constexpr duration longest_survey = 500ms;
constexpr duration longest_purge = 1h;

/// What a verb comes to: a ticket from `io` to a channel of `user`.
struct ticket_source {
  transport_actor io;
  transport_user user;
};

using ticket_router = std::function<result<ticket_source>(const msg::control_request&)>;

error unknown_verb(const std::string& verb) {
  return fail(errc::not_implemented, "what listens there does not know {}", quote(verb));
}

error no_experts() {
  return fail(errc::not_found, "the node hosts no experts; start it with --experts");
}

result<ticket_source> offer_path(const std::map<std::string, transport_actor>& paths,
                                 const std::string& name, const transport_user& user) {
  const auto path = paths.find(name);
  if (path == paths.end())
    return fail(errc::no_capable_backend, "it does not offer the transport {}", quote(name));
  return ticket_source{path->second, user};
}

result<ticket_source> route_for(const node_services& node, const msg::control_request& wanted) {
  const bool for_experts = wanted.verb == control::experts_verb;
  if (wanted.verb == control::join_verb && node.cluster.actor) {
    TOWPATH_TRY(versions, control::decode_versions(wanted.body));
    TOWPATH_CHECK(check_peer_version(versions.own, versions.oldest));
    return ticket_source{node.cluster.io, node.cluster.actor};
  }
  if (wanted.verb != control::attach_verb && !for_experts)
    return unknown_verb(wanted.verb);
  TOWPATH_TRY(asked, control::decode_ticket_request(wanted.body));
  if (asked.sender != incarnation{} && asked.sender != node.identity.id)
    return fail(errc::stale_handle, "the node has restarted");
  if (asked.transport == "shm" && !asked.machine.empty() && !machine_id().empty() &&
      asked.machine != machine_id())
    return fail(errc::no_capable_backend, "it is on another machine, and so shares no memory");
  if (for_experts)
    return node.experts.host ? offer_path(node.experts.paths, asked.transport, node.experts.host)
                             : no_experts();
  // A client that asks for this very run has heard of it from a member, so it has joined.
  if (const auto stage = node.life->now_at();
      (stage == life_cycle::stage::joining && asked.sender == incarnation{}) ||
      stage == life_cycle::stage::stopping)
    return fail(errc::unreachable, "the node is {}", node.life->name());
  return offer_path(node.paths, asked.transport, node.leader);
}

/// A member that has left is away, and will catch up.
result<std::string> sum_purges(const result<std::string>& own, const member_answers& others) {
  TOWPATH_CHECK(own);
  TOWPATH_TRY(total, control::decode_purged(*own));
  for (const auto& [who, answer] : others.answers) {
    const auto counts = answer ? control::decode_purged(*answer) : answer.error();
    if (!counts)
      return about(who.address, counts.error());
    for (const auto& tier : *counts) {
      const auto known = std::ranges::find(total, tier.name, &purged_tier::name);
      (known != total.end() ? *known : total.emplace_back(purged_tier{tier.name})).blocks +=
          tier.blocks;
    }
  }
  return control::encode_purged(total);
}

result<std::string> list_hosts(const result<std::string>& own, const member_answers& others) {
  control::expert_hosts hosts;
  if (own)
    hosts.emplace_back("", *own);
  for (const auto& [who, model] : others.answers)
    if (model)
      hosts.emplace_back(who.address, *model);
  return control::encode_expert_hosts(hosts);
}

class gateway final : public service_actor<gateway_actor> {
public:
  gateway(caf::actor_config& config, node_services node, ticket_router route)
      : service_actor(config, "gateway"), node_(std::move(node)), route_(std::move(route)) {}

  behavior_type make_behavior() override {
    return {[this](const msg::control_request& wanted) {
      auto reply = make_response_promise<caf::typed_response_promise<msg::control_reply>>();
      answer(wanted, [reply](const result<std::string>& body) mutable {
        reply.deliver(body ? msg::control_reply{control::version, 0, *body}
                           : msg::control_reply{control::version,
                                                static_cast<std::uint16_t>(body.error().code),
                                                body.error().message});
      });
      return reply;
    }};
  }

  void on_exit() override {
    node_ = {};
    route_ = nullptr;
  }

private:
  using responder = std::function<void(const result<std::string>&)>;
  using combiner =
      std::function<result<std::string>(const result<std::string>&, const member_answers&)>;

  template <class Actor, class Message, class Then>
  void ask(const Actor& actor, Message message, const responder& done, Then then) {
    request(actor, caf::infinite, std::move(message))
        .then(std::move(then),
              [done](const caf::error&) { done(fail(errc::peer_lost, "it is stopping")); });
  }

  void answer(const msg::control_request& wanted, const responder& done) {
    const auto is = [&](const char* verb) { return node_.leader && wanted.verb == verb; };
    if (wanted.version != control::version)
      done(fail(errc::protocol, "the client speaks control protocol {}, and the node speaks {}",
                wanted.version, control::version));
    else if (is(control::node_status_verb))
      report_status(done);
    else if (is(control::status_verb))
      ask_all({control::node_status_verb, "{}", longest_survey}, done,
              [](const result<std::string>& own, const member_answers& others) {
                return own ? encode_cluster_status(*own, others) : own;
              });
    else if (is(control::expert_model_verb))
      done(node_.experts.host ? result<std::string>{node_.experts.model.name} : no_experts());
    else if (is(control::expert_hosts_verb))
      ask_all({control::expert_model_verb, "{}", longest_survey}, done, list_hosts);
    else if (is(control::node_purge_verb) || is(control::purge_verb))
      purge(wanted, done);
    else if (is(control::change_experts_verb))
      change_experts(wanted.body, done);
    else
      give_ticket(wanted, done);
  }

  /// Makes a call on all members and on this node at once.
  void ask_all(const msg::ask_members& question, const responder& done, const combiner& combine) {
    struct halves {
      std::optional<result<std::string>> own;
      std::optional<member_answers> others;
    };
    const auto have = std::make_shared<halves>();
    const auto finish = [have, done, combine] {
      if (have->own && have->others)
        done(combine(*have->own, *have->others));
    };
    if (node_.cluster.actor)
      ask(node_.cluster.actor, question, done, [have, finish](member_answers& others) {
        have->others = std::move(others);
        finish();
      });
    else
      have->others = member_answers{};
    answer({control::version, question.verb, question.body},
           [have, finish](const result<std::string>& own) {
             have->own = own;
             finish();
           });
  }

  void give_ticket(const msg::control_request& wanted, const responder& done) {
    const bool for_peer = wanted.verb == control::join_verb;
    const auto source = route_(wanted);
    if (!source && for_peer &&
        std::exchange(last_refusal_, source.error().message) != source.error().message)
      log(log_level::warning, "refused a node: {}", source.error().message);
    if (!source)
      return done(source.error());
    ask(source->io, msg::invite{source->user}, done,
        [this, done, for_peer](const msg::invited& made) {
          if (!made.ticket)
            return done(made.ticket.error());
          done(for_peer ? control::encode_peer_ticket({node_.identity.id, *made.ticket})
                        : control::encode_ticket(*made.ticket));
        });
  }

  void report_status(const responder& done) {
    ask(node_.leader, msg::get_cache_stats{}, done, [this, done](const cache_stats& cache) {
      if (!node_.experts.host)
        return done(encode_node_status(node_.identity, node_.life->name(), cache, nullptr));
      ask(node_.experts.host, msg::get_expert_stats{}, done,
          [this, done, cache](const expert_stats& experts) {
            done(encode_node_status(node_.identity, node_.life->name(), cache, &experts));
          });
    });
  }

  void change_experts(const std::string& body, const responder& done) {
    const auto change = node_.experts.host ? control::decode_expert_change(body) : no_experts();
    if (!change)
      return done(change.error());
    if (node_.experts_are_placed)
      return done(
          fail(errc::invalid_argument, "with experts_memory, the cluster picks its experts"));
    ask(node_.experts.host, msg::change_experts{change->load, change->layers, change->ids}, done,
        [done](const msg::experts_changed& made) {
          done(made.count ? result<std::string>{std::to_string(*made.count)} : made.count.error());
        });
  }

  void purge(const msg::control_request& wanted, const responder& done) {
    auto record = control::decode_purge(wanted.body);
    if (!record)
      return done(record.error());
    const auto note = [this](const purge_record& made, bool publish) {
      if (node_.cluster.actor)
        send(node_.cluster.actor, msg::note_purge{made, publish});
    };
    if (wanted.verb == control::node_purge_verb) {
      note(*record, false);
      return ask(node_.leader, msg::purge{record->filter}, done, [done](const msg::purged& made) {
        done(made.counts ? result<std::string>{control::encode_purged(*made.counts)}
                         : made.counts.error());
      });
    }
    record->made_at =
        std::chrono::floor<std::chrono::milliseconds>(std::chrono::system_clock::now());
    ask_all({control::node_purge_verb, control::encode_purge(*record), longest_purge}, done,
            [note, made = *record](const result<std::string>& own, const member_answers& others) {
              note(made, true);
              return sum_purges(own, others);
            });
  }

  node_services node_;
  ticket_router route_;
  std::string last_refusal_;
};

} // namespace

gateway_actor spawn_gateway(caf::actor_system& system, const node_services& node) {
  return system.spawn<gateway>(node, ticket_router{[node](const msg::control_request& wanted) {
                                 return route_for(node, wanted);
                               }});
}

gateway_actor spawn_relay_gateway(caf::actor_system& system, incarnation self, transport_user relay,
                                  std::map<std::string, transport_actor> paths) {
  ticket_router route = [self, relay = std::move(relay), paths = std::move(paths)](
                            const msg::control_request& wanted) -> result<ticket_source> {
    if (wanted.verb != control::relay_verb)
      return unknown_verb(wanted.verb);
    TOWPATH_TRY(asked, control::decode_ticket_request(wanted.body));
    if (asked.sender != self)
      return fail(errc::stale_handle, "the metadata is from an earlier run of the sender");
    return offer_path(paths, asked.transport, relay);
  };
  return system.spawn<gateway>(node_services{}, std::move(route));
}

} // namespace towpath
