#include <towpath/control/control_endpoint.hpp>

#include <towpath/actors/actor_mailbox.hpp>
#include <towpath/actors/service_actor.hpp>
#include <towpath/control/control_connection.hpp>
#include <towpath/control/control_system.hpp>
#include <towpath/control/control_wire.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/messages/signatures.hpp>

#include <caf/send.hpp>

namespace towpath {
namespace {

/// A handler's answer, on its way back from whichever thread gave it.
struct call_answered {
  std::uint64_t number = 0;
  caf::message content;
};

} // namespace
} // namespace towpath

TOWPATH_LOCAL_MESSAGE(call_answered)

namespace towpath {
namespace {

constexpr long max_connections = 512;

class endpoint_actor final : public service_actor<any_messages> {
public:
  endpoint_actor(caf::actor_config& config, control::handler serve,
                 std::shared_ptr<actor_mailbox> mailbox)
      : service_actor(config, "control endpoint"), serve_(std::move(serve)),
        mailbox_(std::move(mailbox)) {}

  caf::behavior make_behavior() override {
    set_down_handler([this](const caf::down_msg& down) {
      if (const auto gone = callers_.extract(down.source); gone && serve_.on_lost)
        serve_.on_lost({gone.mapped()});
    });
    return behavior_for(static_cast<control::request*>(nullptr));
  }

  void on_exit() override {
    serve_ = {};
    promises_.clear();
    callers_.clear();
  }

private:
  template <class... Requests>
  caf::behavior behavior_for(const std::variant<Requests...>*) {
    return {
        [this](Requests& request) { serve(std::move(request)); }...,
        [this](const control::v1::call& received) {
          control::v1::serve(received, serve_.on_call, [respond = promise()](auto answer) {
            respond(caf::make_message(std::move(answer)));
          });
        },
        [this](call_answered& event) {
          promises_.extract(event.number).mapped().deliver(std::move(event.content));
        },
    };
  }

  template <class Request>
  void serve(Request request) {
    const auto caller = identify_caller();
    const auto respond = [respond = promise()](result<control::reply> outcome) {
      using answer = control::answer<typename Request::reply>;
      auto reply = control::reply_to<Request>(std::move(outcome));
      respond(
          caf::make_message(reply ? answer{.value = std::move(*reply)} : answer{reply.error()}));
    };
    serve_.on_call({std::move(request), control::responder{respond}, caller});
  }

  /// A connection has one sender, which goes down when the connection closes.
  control::caller_id identify_caller() {
    if (!current_sender())
      return {};
    const auto [entry, is_new] =
        callers_.try_emplace(current_sender()->address(), control::caller_id{++last_number_});
    if (is_new)
      monitor(current_sender());
    return entry->second;
  }

  /// Answers the request in hand, from any thread.
  std::function<void(caf::message)> promise() {
    promises_.emplace(++last_number_, make_response_promise());
    return [mailbox = mailbox_, number = last_number_](caf::message content) {
      mailbox->post(call_answered{number, std::move(content)});
    };
  }

  control::handler serve_;
  std::shared_ptr<actor_mailbox> mailbox_;
  std::uint64_t last_number_ = 0;
  std::map<std::uint64_t, caf::response_promise> promises_;
  std::map<caf::actor_addr, control::caller_id> callers_;
};

} // namespace

control_endpoint::control_endpoint(control::handler serve)
    : system_(control_system::shared()), mailbox_(std::make_shared<actor_mailbox>()) {
  const leaves_no_hold scope;
  actor_ = system_->get().spawn<endpoint_actor>(std::move(serve), mailbox_);
  mailbox_->open(actor_);
}

control_endpoint::~control_endpoint() {
  mailbox_->close();
  caf::anon_send_exit(actor_, caf::exit_reason::user_shutdown);
}

void control_endpoint::accept(secure_connection connection) {
  if (slots_.use_count() > max_connections)
    return note_warning(
        "shortage", "connections",
        fmt::format("refused a connection: the control port has its limit of {}", max_connections));
  const leaves_no_hold scope;
  // A silent caller keeps its connection, since it may hold credits that it can still write to.
  auto adopted = control::adopt_connection(std::move(connection), actor_, {}, slots_);
  caf::anon_send(adopted.broker, caf::publish_atom_v, std::move(adopted.scribe),
                 control::nominal_port, caf::actor_cast<caf::strong_actor_ptr>(actor_),
                 std::set<std::string>{control::version_name});
}

} // namespace towpath
