#include <towpath/node/credit_service.hpp>

#include <towpath/actors/service_actor.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <map>

namespace towpath {
namespace {

constexpr std::size_t max_holders = 65536;

class remote_holder final : public service_actor<gateway_actor> {
public:
  remote_holder(caf::actor_config& config, credit_pool_actor pool)
      : service_actor(config, "remote credit holder"), pool_(std::move(pool)) {}

  behavior_type make_behavior() override {
    return {[this](const control::call& asked) { pass_on(asked.content, asked.respond); }};
  }

  void on_exit() override { pool_ = nullptr; }

private:
  void pass_on(const control::request& asked, const control::responder& done) {
    const auto ended = [done](const caf::error&) {
      done(fail(errc::peer_lost, "the credit pool has stopped"));
    };
    if (const auto* x = std::get_if<control::acquire_credit>(&asked))
      return request(pool_, caf::infinite,
                     msg::acquire_credit{x->size, x->timeout, x->if_hung, x->tag})
          .then([done](const msg::acquired& got) { done(got.outcome); }, ended);
    if (const auto* x = std::get_if<control::release_credit>(&asked))
      return request(pool_, caf::infinite, msg::release_credit{x->lease})
          .then(
              [done](const msg::released& got) {
                got.outcome ? done(control::done{}) : done(got.outcome.error());
              },
              ended);
    if (std::holds_alternative<control::get_credit_stats>(asked))
      return request(pool_, caf::infinite, msg::get_credit_stats{})
          .then([done](const credit_pool_stats& stats) { done(stats); }, ended);
    if (const auto* x = std::get_if<control::cancel_acquire>(&asked))
      send(pool_, msg::cancel_acquire{x->tag});
    else
      send(pool_, msg::renew_credits{});
    done(control::done{});
  }

  credit_pool_actor pool_;
};

class credit_service final : public service_actor<credit_service_actor> {
public:
  explicit credit_service(caf::actor_config& config) : service_actor(config, "credit service") {}

  behavior_type make_behavior() override {
    return {
        [this](const msg::share_credit_pool& shared) { pools_[shared.name] = shared.pool; },
        [this](control::call& asked) { pass_on(std::move(asked)); },
        [this](control::caller_lost lost) {
          end_holders([&](const holder_key& key) { return std::get<0>(key) == lost.caller; });
        },
    };
  }

  void on_exit() override {
    end_holders([](const holder_key&) { return true; });
    pools_.clear();
  }

private:
  using holder_key = std::tuple<control::caller_id, std::string, std::uint64_t>;

  void pass_on(control::call asked) {
    const auto [name, actor] = *holder_in(asked.content);
    const holder_key key{asked.caller, name, actor};
    const auto pool = pools_.find(name);
    if (pool == pools_.end())
      return asked.respond(
          fail(errc::not_found, "the node shares no credit pool named {}", quote(name)));
    if (std::holds_alternative<control::revoke_credits>(asked.content)) {
      if (const auto ended = holders_.extract(key))
        send_exit(ended.mapped(), caf::exit_reason::user_shutdown);
      return asked.respond(control::done{});
    }
    if (holders_.size() == max_holders && !holders_.contains(key))
      return asked.respond(fail(errc::overloaded, "{} remote actors use credits", max_holders));
    auto& holder = holders_[key];
    if (!holder)
      holder = system().spawn<remote_holder>(pool->second);
    send(holder, std::move(asked));
  }

  template <class Chosen>
  void end_holders(Chosen chosen) {
    std::erase_if(holders_, [&](const auto& each) {
      if (!chosen(each.first))
        return false;
      caf::anon_send_exit(each.second, caf::exit_reason::user_shutdown);
      return true;
    });
  }

  std::map<std::string, credit_pool_actor> pools_;
  std::map<holder_key, gateway_actor> holders_;
};

} // namespace

credit_service_actor spawn_credit_service(caf::actor_system& system) {
  return system.spawn<credit_service>();
}

const control::credit_holder* holder_in(const control::request& asked) {
  return std::visit(
      [](const auto& each) -> const control::credit_holder* {
        if constexpr (requires { each.holder; })
          return &each.holder;
        return nullptr;
      },
      asked);
}

} // namespace towpath
