#include <towpath/node/gateway.hpp>

#include <towpath/actors/service_actor.hpp>
#include <towpath/control/node_address.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/node/cluster/membership.hpp>
#include <towpath/node/status/tenant_digests.hpp>

namespace towpath {
namespace {

using namespace std::chrono_literals;
using control::responder;
using control::scope;

// A member that takes longer is shown as silent.
constexpr duration longest_survey = 500ms;
constexpr duration longest_purge = 1h;

error no_experts() {
  return fail(errc::not_found, "the node hosts no experts; start it with --experts");
}

status check_attach(const node_services& node, const control::attach& asked) {
  using stage = life_cycle::stage;
  if (asked.wanted != control::service::kv && asked.wanted != control::service::experts)
    return fail(errc::not_implemented, "what listens there is a node, and no relay");
  if (asked.expected != incarnation{} && asked.expected != node.identity.id)
    return fail(errc::stale_handle, "the node has restarted");
  if (asked.transport == "shm" && !asked.machine.empty() && !machine_id().empty() &&
      asked.machine != machine_id())
    return fail(errc::no_capable_backend, "it is on another machine, and so shares no memory");
  if (asked.wanted == control::service::experts)
    return node.experts.host ? status{} : no_experts();
  // A client that asks for this very run has heard of it from a member, so it has joined.
  if (const auto current = node.life->current();
      (current == stage::joining && asked.expected == incarnation{}) || current == stage::stopping)
    return fail(errc::unreachable, "the node is {}", node.life->name());
  return {};
}

/// A member that has left is away, and will catch up.
result<purge_counts> sum_purges(result<purge_counts> total, const member_answers& others) {
  TOWPATH_CHECK(total);
  for (const auto& [address, problem] : others.absent)
    note_warning("purge_missed_a_node", address,
                 fmt::format("a purge did not reach {}, which applies it when it joins again: {}",
                             address, problem));
  for (const auto& [who, answer] : others.answers) {
    const auto counts = control::reply_to<control::purge>(answer);
    if (!counts)
      return about(who.address, counts.error());
    for (const auto& tier : *counts) {
      const auto known = std::ranges::find(*total, tier.name, &purged_tier::name);
      (known != total->end() ? *known : total->emplace_back(purged_tier{tier.name})).blocks +=
          tier.blocks;
    }
  }
  return total;
}

using host_list = control::list_expert_hosts::reply;

result<host_list> list_hosts(const result<host_list>& own, const member_answers& others) {
  auto hosts = own ? *own : host_list{};
  for (const auto& [who, answer] : others.answers)
    if (const auto theirs = control::reply_to<control::list_expert_hosts>(answer))
      hosts.push_back({who.address, theirs->at(0).model});
  return hosts;
}

class gateway final : public service_actor<gateway_actor> {
public:
  gateway(caf::actor_config& config, node_services node)
      : service_actor(config, "gateway"), node_(std::move(node)) {}

  behavior_type make_behavior() override {
    return {[this](const control::call& asked) { dispatch(asked.content, asked.respond); }};
  }

  void on_exit() override { node_ = {}; }

private:
  void dispatch(const control::request& asked, const responder& done) {
    std::visit([&](const auto& each) { answer(each, done); }, asked);
  }

  /// If `actor` has ended, `then` is dropped, and with it the responder that it holds.
  template <class Actor, class Message, class Then>
  void ask(const Actor& actor, Message message, Then then) {
    request(actor, caf::infinite, std::move(message)).then(std::move(then), [](const caf::error&) {
    });
  }

  /// Asks all members and this node at once.
  template <class Request, class Combine>
  void ask_all(Request question, duration timeout, const responder& done, const Combine& combine) {
    struct halves {
      std::optional<result<control::reply>> own;
      std::optional<member_answers> others;
    };
    const auto have = std::make_shared<halves>();
    const auto finish = [have, done, combine] {
      if (have->own && have->others)
        done(combine(control::reply_to<Request>(*have->own), *have->others));
    };
    question.reach = scope::node;
    if (node_.cluster.actor)
      ask(node_.cluster.actor, msg::ask_members{question, timeout},
          [have, finish](member_answers& others) {
            have->others = std::move(others);
            finish();
          });
    else
      have->others = member_answers{};
    dispatch(question, responder{[have, finish](const result<control::reply>& own) {
               have->own = own;
               finish();
             }});
  }

  void answer(const control::attach& asked, const responder& done) {
    if (const auto allowed = check_attach(node_, asked); !allowed)
      return done(allowed.error());
    const bool for_experts = asked.wanted == control::service::experts;
    const auto& paths = for_experts ? node_.experts.paths : node_.paths;
    const auto path = paths.find(asked.transport);
    if (path == paths.end())
      return done(fail(errc::no_capable_backend, "it does not offer the transport {}",
                       quote(asked.transport)));
    ask(path->second,
        msg::invite{for_experts ? transport_user{node_.experts.host}
                                : transport_user{node_.leader}},
        [done](const msg::invited& made) { done(made.ticket); });
  }

  void answer(const control::join& asked, const responder& done) {
    const auto allowed = node_.cluster.actor ? check_peer_version(asked.version, asked.oldest)
                                             : fail(errc::not_implemented, "it joins no cluster");
    if (!allowed) {
      if (std::exchange(last_refusal_, allowed.error().message) != allowed.error().message)
        log(log_level::warning, "refused a node: {}", last_refusal_);
      return done(allowed.error());
    }
    ask(node_.cluster.io, msg::invite{node_.cluster.actor},
        [done, id = node_.identity.id](const msg::invited& made) {
          made.ticket ? done(control::peer_ticket{id, *made.ticket}) : done(made.ticket.error());
        });
  }

  void answer(const control::get_status& asked, const responder& done) {
    if (asked.reach == scope::cluster)
      return ask_all(
          asked, longest_survey, done,
          [digest = node_.tenant_digest](const result<std::string>& own,
                                         const member_answers& others) -> result<std::string> {
            TOWPATH_CHECK(own);
            auto document = encode_cluster_status(*own, others);
            return digest ? add_tenant_digests(document, digest) : document;
          });
    ask(node_.leader, msg::get_cache_stats{}, [this, done](const cache_stats& cache) {
      if (!node_.experts.host)
        return done(encode_node_status(node_.identity, node_.life->name(), cache, nullptr));
      ask(node_.experts.host, msg::get_expert_stats{},
          [this, done, cache](const expert_stats& experts) {
            done(encode_node_status(node_.identity, node_.life->name(), cache, &experts));
          });
    });
  }

  void answer(const control::list_expert_hosts& asked, const responder& done) {
    if (asked.reach == scope::cluster)
      ask_all(asked, longest_survey, done, list_hosts);
    else if (node_.experts.host)
      done(host_list{{"", node_.experts.model.name}});
    else
      done(no_experts());
  }

  void answer(const control::change_experts& asked, const responder& done) {
    if (!node_.experts.host)
      return done(no_experts());
    if (node_.experts_are_placed)
      return done(
          fail(errc::invalid_argument, "with experts_memory, the cluster picks its experts"));
    ask(node_.experts.host, msg::change_experts{asked.load, asked.layers, asked.ids},
        [done](const msg::experts_changed& made) { done(made.count); });
  }

  void answer(const control::purge& asked, const responder& done) {
    if (asked.reach == scope::node)
      return purge_here(asked.record, done);
    if (!node_.cluster.actor)
      return purge_here({asked.record.filter}, done);
    ask(node_.cluster.actor, msg::stamp_purge{asked.record.filter},
        [this, done](const msg::purge_stamped& made) {
          ask_all(control::purge{.record = made.record}, longest_purge, done,
                  [this](result<purge_counts> own, const member_answers& others) {
                    send(node_.cluster.actor, msg::publish_purges{});
                    return sum_purges(std::move(own), others);
                  });
        });
  }

  /// The blocks go while the list is saved, so that a disk that hangs keeps none of them visible.
  void purge_here(const purge_record& made, const responder& done) {
    struct halves {
      std::optional<result<purge_counts>> counts;
      std::optional<status> saved;
    };
    const auto have = std::make_shared<halves>();
    const auto finish = [have, done] {
      if (!have->counts || (*have->counts && !have->saved))
        return;
      if (!*have->counts || *have->saved)
        return done(*have->counts);
      done(fail(have->saved->error().code,
                "the blocks are gone, but nodes that are away may never hear of it, since the list "
                "of purges was not saved: {}; mend that, and purge again",
                have->saved->error().message));
    };
    if (node_.cluster.actor)
      ask(node_.cluster.actor, msg::note_purge{made, node_.wall_clock()},
          [have, finish](const msg::purge_noted& noted) {
            have->saved = noted.outcome;
            finish();
          });
    else
      have->saved = status{};
    ask(node_.leader, msg::purge{made.filter}, [have, finish](const msg::purged& purged) {
      have->counts = purged.counts;
      finish();
    });
  }

  /// The requests for credits go to the node's `credit_service` instead.
  template <class Request>
  void answer(const Request&, const responder& done) {
    done(fail(errc::internal, "the request is not the gateway's"));
  }

  node_services node_;
  std::string last_refusal_;
};

} // namespace

gateway_actor spawn_gateway(caf::actor_system& system, const node_services& node) {
  return system.spawn<gateway>(node);
}

} // namespace towpath
