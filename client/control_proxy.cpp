#include <towpath/client/control_proxy.hpp>

#include <towpath/actors/actor_mailbox.hpp>
#include <towpath/actors/service_actor.hpp>
#include <towpath/client/client_setup.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/process_setup.hpp>
#include <towpath/transports/net/address.hpp>

namespace towpath {
namespace {

struct node_answered {
  std::uint64_t number = 0;
  result<control::reply> answer;
};

} // namespace
} // namespace towpath

TOWPATH_LOCAL_MESSAGE(node_answered)

namespace towpath {
namespace {

// The pool keeps a request's own deadline, so the call needs only the time to hear of that.
constexpr duration pool_answer_time = std::chrono::seconds{3};

/// An actor that turns its requests into calls on one node.
template <class Interface>
class control_proxy
    : public service_actor<typename Interface::template extend<msg::event<node_answered>>> {
public:
  control_proxy(caf::actor_config& config, const char* name, std::string address,
                std::shared_ptr<control_client> control)
      : control_proxy::service_actor(config, name), address_(std::move(address)),
        control_(std::move(control)) {}

  void on_exit() override {
    mailbox_->close();
    control_ = nullptr;
    for (const auto& [number, then] : std::exchange(awaited_, {}))
      then(fail(errc::cancelled, "the actor for {} has stopped", address_));
  }

protected:
  void call(control::request request, duration timeout,
            std::function<void(result<control::reply>)> then) {
    mailbox_->open(this->ctrl());
    awaited_.emplace(++last_number_, std::move(then));
    control_->call(address_, std::move(request), timeout,
                   control::responder{[mailbox = mailbox_, number = last_number_](auto answer) {
                     mailbox->post(node_answered{number, std::move(answer)});
                   }});
  }

  /// Answers the request in hand with a `Reply` that holds the node's answer.
  template <class Reply, class Request>
  caf::typed_response_promise<Reply> forward(result<Request> request, duration timeout) {
    auto promise = this->template make_response_promise<caf::typed_response_promise<Reply>>();
    const auto then = [promise](result<control::reply> answer) mutable {
      auto value = control::reply_to<Request>(std::move(answer));
      if constexpr (std::is_same_v<Reply, msg::released>)
        promise.deliver(Reply{value ? status{} : value.error()});
      else if constexpr (!std::is_same_v<Reply, credit_pool_stats>)
        promise.deliver(Reply{std::move(value)});
      else if (value)
        promise.deliver(*value);
      else
        promise.deliver(caf::make_error(caf::sec::runtime_error, value.error().message));
    };
    if (request)
      call(std::move(*request), timeout, then);
    else
      std::function{then}(request.error());
    return promise;
  }

  void on_answer(node_answered& event) {
    awaited_.extract(event.number).mapped()(std::move(event.answer));
  }

private:
  std::string address_;
  std::shared_ptr<control_client> control_;
  std::shared_ptr<actor_mailbox> mailbox_ = std::make_shared<actor_mailbox>();
  std::uint64_t last_number_ = 0;
  std::map<std::uint64_t, std::function<void(result<control::reply>)>> awaited_;
};

class node_proxy final : public control_proxy<remote_node> {
public:
  using control_proxy::control_proxy;

  behavior_type make_behavior() override {
    const auto change = [this](bool load, const auto& asked) {
      return forward<msg::change_experts_reply, control::change_experts>(
          control::change_experts{load, asked.which.layers, asked.which.ids}, asked.timeout);
    };
    return {
        [this](const msg::node_status_request& asked) {
          return forward<msg::node_status_reply, control::get_status>(control::get_status{},
                                                                      asked.timeout);
        },
        [this](const msg::purge_request& asked) {
          return forward<msg::purge_reply>(purge_request(asked.filter), asked.timeout);
        },
        [change](const msg::load_experts_request& asked) { return change(true, asked); },
        [change](const msg::unload_experts_request& asked) { return change(false, asked); },
        [this](node_answered& event) { on_answer(event); },
    };
  }
};

class pool_proxy final : public control_proxy<credit_pool_actor> {
public:
  pool_proxy(caf::actor_config& config, std::string address, std::string pool,
             std::shared_ptr<control_client> control)
      : control_proxy(config, "remote credit pool", std::move(address), std::move(control)),
        pool_(std::move(pool)) {}

  behavior_type make_behavior() override {
    when_down([this](const caf::down_msg& down) {
      tell(control::revoke_credits{{pool_, down.source.id()}});
    });
    return {
        [this](const msg::acquire_credit& asked) { return acquire(asked); },
        [this](const msg::release_credit& given) {
          return forward<msg::released, control::release_credit>(
              control::release_credit{holder(), given.lease}, pool_answer_time);
        },
        [this](const msg::cancel_acquire& asked) {
          tell(control::cancel_acquire{holder(), asked.tag});
        },
        [this](msg::renew_credits) { tell(control::renew_credits{holder()}); },
        [this](msg::get_credit_stats) {
          return forward<credit_pool_stats, control::get_credit_stats>(
              control::get_credit_stats{holder()}, pool_answer_time);
        },
        [this](msg::wakeup) { expire(); },
        [this](node_answered& event) { on_answer(event); },
    };
  }

private:
  using acquire_promise = caf::typed_response_promise<msg::acquired>;

  control::credit_holder holder() { return {pool_, watch_sender()}; }

  void tell(control::request request) {
    call(std::move(request), pool_answer_time, [](const result<control::reply>&) {});
  }

  /// A grant that comes after its request has ended would be held by nobody. So the call waits for
  /// as long as the connection lasts, and such a grant is given back.
  acquire_promise acquire(const msg::acquire_credit& asked) {
    const auto who = holder();
    auto promise = make_response_promise<acquire_promise>();
    if (who.actor == 0)
      return promise;
    const auto number = ++last_acquire_;
    const auto deadline = deadline_after(now() + pool_answer_time, asked.timeout);
    acquiring_.emplace(number, std::pair{deadline, promise});
    wake_by(deadline);
    call(control::acquire_credit{who, asked.size, asked.timeout, asked.if_hung, asked.tag},
         duration::max(), [this, who, number](result<control::reply> answer) {
           auto granted = control::reply_to<control::acquire_credit>(std::move(answer));
           if (const auto waiting = acquiring_.extract(number))
             waiting.mapped().second.deliver(msg::acquired{std::move(granted)});
           else if (granted)
             tell(control::release_credit{who, granted->lease});
         });
    return promise;
  }

  void expire() {
    std::erase_if(acquiring_, [this](const auto& each) {
      auto [deadline, promise] = each.second;
      if (deadline > now())
        wake_by(deadline);
      else
        promise.deliver(msg::acquired{fail(errc::timeout, "the pool's node does not answer")});
      return deadline <= now();
    });
  }

  std::string pool_;
  std::uint64_t last_acquire_ = 0;
  std::map<std::uint64_t, std::pair<time_point, acquire_promise>> acquiring_;
};

} // namespace

remote_node detail::spawn_remote_node(caf::actor_system& system, std::string address,
                                      std::shared_ptr<control_client> control) {
  const char* name = "remote node";
  return system.spawn<node_proxy>(name, std::move(address), std::move(control));
}

credit_pool_actor detail::spawn_remote_credit_pool(caf::actor_system& system, std::string address,
                                                   std::string name,
                                                   std::shared_ptr<control_client> control) {
  return system.spawn<pool_proxy>(std::move(address), std::move(name), std::move(control));
}

result<remote_node> spawn_remote_node(caf::actor_system& system, const std::string& address,
                                      const std::string& credentials) {
  return guarded_open([&]() -> result<remote_node> {
    TOWPATH_CHECK(check_address(address));
    return detail::spawn_remote_node(system, address, make_control_client({credentials}));
  });
}

result<credit_pool_actor> spawn_remote_credit_pool(caf::actor_system& system,
                                                   const std::string& address, std::string name,
                                                   const std::string& credentials) {
  return guarded_open([&]() -> result<credit_pool_actor> {
    TOWPATH_CHECK(check_address(address));
    return detail::spawn_remote_credit_pool(
        system, address, std::move(name),
        make_control_client({.credentials = credentials, .keep_connections = true}));
  });
}

} // namespace towpath
