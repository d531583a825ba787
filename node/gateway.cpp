#include <towpath/node/gateway.hpp>

#include <towpath/actors/service_actor.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

namespace towpath {
namespace {

msg::control_reply reply_of(result<std::string> body) {
  if (!body)
    return {control::version, static_cast<std::uint16_t>(body.error().code), body.error().message};
  return {control::version, 0, std::move(*body)};
}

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

class gateway final : public service_actor<gateway_actor> {
public:
  /// `leader` is null for a relay, and `experts` for a node that hosts none.
  gateway(caf::actor_config& config, control::node_identity node, leader_actor leader,
          expert_host_actor experts, ticket_router route)
      : service_actor(config, "gateway"), node_(std::move(node)), leader_(std::move(leader)),
        experts_(std::move(experts)), route_(std::move(route)) {}

  behavior_type make_behavior() override {
    return {[this](const msg::control_request& wanted) { return answer(wanted); }};
  }

  void on_exit() override {
    leader_ = nullptr;
    experts_ = nullptr;
    route_ = nullptr;
  }

private:
  using promise = caf::typed_response_promise<msg::control_reply>;

  promise answer(const msg::control_request& wanted) {
    auto reply = make_response_promise<promise>();
    const auto on_error = [reply](const caf::error&) mutable {
      reply.deliver(reply_of(fail(errc::peer_lost, "it is stopping")));
    };
    if (wanted.version != control::version)
      reply.deliver(reply_of(fail(errc::protocol,
                                  "the client speaks control protocol {}, and the node speaks {}",
                                  wanted.version, control::version)));
    else if (wanted.verb == control::status_verb && leader_)
      report_status(reply, on_error);
    else if (wanted.verb == control::change_experts_verb && leader_)
      change_experts(wanted.body, reply, on_error);
    else if (wanted.verb == control::purge_verb && leader_)
      purge(wanted.body, reply, on_error);
    else if (const auto source = route_(wanted); !source)
      reply.deliver(reply_of(source.error()));
    else
      request(source->io, caf::infinite, msg::invite{source->user})
          .then(
              [reply](const msg::invited& made) mutable {
                reply.deliver(made.ticket ? reply_of(control::encode_ticket(*made.ticket))
                                          : reply_of(made.ticket.error()));
              },
              on_error);
    return reply;
  }

  template <class OnError>
  void report_status(promise reply, OnError on_error) {
    const auto add_experts = [this, reply, on_error](const cache_stats& cache) mutable {
      if (!experts_) {
        reply.deliver(reply_of(control::encode_status(node_, cache)));
        return;
      }
      request(experts_, caf::infinite, msg::get_expert_stats{})
          .then(
              [this, reply, cache](const expert_stats& experts) mutable {
                reply.deliver(reply_of(control::encode_status(node_, cache, &experts)));
              },
              on_error);
    };
    request(leader_, caf::infinite, msg::get_cache_stats{}).then(add_experts, on_error);
  }

  template <class OnError>
  void change_experts(const std::string& body, promise reply, OnError on_error) {
    const auto change = experts_ ? control::decode_expert_change(body) : no_experts();
    if (!change) {
      reply.deliver(reply_of(change.error()));
      return;
    }
    request(experts_, caf::infinite,
            msg::change_experts{change->load, change->which.layers, change->which.ids})
        .then(
            [reply](const msg::experts_changed& done) mutable {
              reply.deliver(done.count ? reply_of(std::to_string(*done.count))
                                       : reply_of(done.count.error()));
            },
            on_error);
  }

  template <class OnError>
  void purge(const std::string& body, promise reply, OnError on_error) {
    const auto filter = control::decode_purge(body);
    if (!filter) {
      reply.deliver(reply_of(filter.error()));
      return;
    }
    request(leader_, caf::infinite, msg::purge{*filter})
        .then(
            [reply](const msg::purged& done) mutable {
              reply.deliver(done.counts ? reply_of(control::encode_purged(*done.counts))
                                        : reply_of(done.counts.error()));
            },
            on_error);
  }

  control::node_identity node_;
  leader_actor leader_;
  expert_host_actor experts_;
  ticket_router route_;
};

} // namespace

gateway_actor spawn_gateway(caf::actor_system& system, control::node_identity node,
                            leader_actor leader, transport_actor io, expert_service experts) {
  ticket_router route = [cache = ticket_source{std::move(io), leader},
                         experts](const msg::control_request& wanted) -> result<ticket_source> {
    if (wanted.verb == control::attach_verb)
      return cache;
    if (wanted.verb != control::experts_verb)
      return unknown_verb(wanted.verb);
    if (!experts.host)
      return no_experts();
    TOWPATH_TRY(wish, control::decode_ticket_wish(wanted.body));
    return offer_path(experts.paths, wish.transport, experts.host);
  };
  return system.spawn<gateway>(std::move(node), std::move(leader), std::move(experts.host),
                               std::move(route));
}

gateway_actor spawn_relay_gateway(caf::actor_system& system, incarnation self, transport_user relay,
                                  std::map<std::string, transport_actor> paths) {
  ticket_router route = [self, relay = std::move(relay), paths = std::move(paths)](
                            const msg::control_request& wanted) -> result<ticket_source> {
    if (wanted.verb != control::relay_verb)
      return unknown_verb(wanted.verb);
    TOWPATH_TRY(wish, control::decode_ticket_wish(wanted.body));
    if (wish.sender != self)
      return fail(errc::stale_handle, "the metadata is from an earlier run of the sender");
    return offer_path(paths, wish.transport, relay);
  };
  return system.spawn<gateway>(control::node_identity{}, leader_actor{}, expert_host_actor{},
                               std::move(route));
}

} // namespace towpath
