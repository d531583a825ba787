#pragma once

#include <towpath/core/fail.hpp>
#include <towpath/messages/signatures.hpp>
#include <towpath/simulator/simulation.hpp>

#include <caf/event_based_actor.hpp>
#include <caf/send.hpp>

namespace towpath::simulator {

struct script_step {
  std::function<void(caf::event_based_actor*)> action;
};

} // namespace towpath::simulator

TOWPATH_LOCAL_MESSAGE(simulator::script_step)

namespace towpath::simulator {

/// An actor that sends what a scenario tells it to, in that order.
class scripted_actor {
public:
  scripted_actor(simulation& run, process_id process) : actor_(run.system().spawn<body>()) {
    run.assign(actor_, process);
  }

  template <class Handle, class Message>
  void tell(Handle target, Message message) const {
    caf::anon_send(actor_, script_step{[=](auto* self) { self->send(target, message); }});
  }

  /// `then` takes a `result<Reply>`, which is an error if the target has ended.
  template <class Reply, class Handle, class Message, class Then>
  void ask(const Handle& target, const Message& message, const Then& then) const {
    caf::anon_send(actor_, script_step{[=](auto* self) {
                     self->request(target, caf::infinite, message)
                         .then([then](Reply& reply) { then(result<Reply>{std::move(reply)}); },
                               [then](const caf::error&) {
                                 then(result<Reply>{fail(errc::peer_lost, "the actor has ended")});
                               });
                   }});
  }

  /// Runs the simulation until the reply has come.
  template <class Reply, class Handle, class Message>
  result<Reply> wait_for(simulation& run, const Handle& target, const Message& message) const {
    const auto got = std::make_shared<std::optional<result<Reply>>>();
    ask<Reply>(target, message, [got](result<Reply> reply) { *got = std::move(reply); });
    TOWPATH_CHECK(run.run_until([&got] { return got->has_value(); }, std::chrono::minutes{1}));
    return got->value_or(result<Reply>{});
  }

private:
  class body final : public caf::event_based_actor {
  public:
    using event_based_actor::event_based_actor;

    const char* name() const override { return "caller"; }

    caf::behavior make_behavior() override {
      set_error_handler([](const caf::error&) {});
      return {[this](const script_step& next) { next.action(this); }};
    }
  };

  caf::actor actor_;
};

} // namespace towpath::simulator
