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

class gateway final : public service_actor<gateway_actor> {
public:
  gateway(caf::actor_config& config, control::node_identity node, leader_actor leader,
          transport_actor io)
      : service_actor(config, "gateway"), node_(std::move(node)), leader_(std::move(leader)),
        io_(std::move(io)) {}

  behavior_type make_behavior() override {
    return {[this](const msg::control_request& wanted) { return answer(wanted); }};
  }

  void on_exit() override {
    leader_ = nullptr;
    io_ = nullptr;
  }

private:
  using promise = caf::typed_response_promise<msg::control_reply>;

  promise answer(const msg::control_request& wanted) {
    auto reply = make_response_promise<promise>();
    const auto on_error = [reply](const caf::error&) mutable {
      reply.deliver(reply_of(fail(errc::peer_lost, "the node is stopping")));
    };
    if (wanted.version != control::version)
      reply.deliver(reply_of(fail(errc::protocol,
                                  "the client speaks control protocol {}, and the node speaks {}",
                                  wanted.version, control::version)));
    else if (wanted.verb == control::attach_verb)
      request(io_, caf::infinite, msg::invite{leader_})
          .then(
              [reply](const msg::invited& made) mutable {
                reply.deliver(made.ticket ? reply_of(control::encode_ticket(*made.ticket))
                                          : reply_of(made.ticket.error()));
              },
              on_error);
    else if (wanted.verb == control::status_verb)
      request(leader_, caf::infinite, msg::get_cache_stats{})
          .then(
              [this, reply](const cache_stats& stats) mutable {
                reply.deliver(reply_of(control::encode_status(node_, stats)));
              },
              on_error);
    else
      reply.deliver(
          reply_of(fail(errc::not_implemented, "the node does not know {}", quote(wanted.verb))));
    return reply;
  }

  control::node_identity node_;
  leader_actor leader_;
  transport_actor io_;
};

} // namespace

gateway_actor spawn_gateway(caf::actor_system& system, control::node_identity node,
                            leader_actor leader, transport_actor io) {
  return system.spawn<gateway>(std::move(node), std::move(leader), std::move(io));
}

} // namespace towpath
