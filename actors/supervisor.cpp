#include <towpath/actors/supervisor.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/time.hpp>

#include <caf/actor_clock.hpp>
#include <caf/actor_system.hpp>
#include <caf/event_based_actor.hpp>

#include <algorithm>

namespace towpath {
namespace {

constexpr std::size_t restarts_per_window = 3;
constexpr auto restart_window = std::chrono::minutes{1};

class supervisor final : public caf::event_based_actor {
public:
  supervisor(caf::actor_config& config, std::vector<supervised> children,
             std::function<void(const error&)> on_failure)
      : event_based_actor(config), children_(std::move(children)),
        on_failure_(std::move(on_failure)) {}

  const char* name() const override { return "supervisor"; }

  caf::behavior make_behavior() override {
    keep_alive_ = ctrl();
    for (const auto& child : children_)
      monitor(child.running);
    set_default_handler(caf::drop);
    set_down_handler([this](const caf::down_msg& down) { on_down(down); });
    set_exit_handler([this](const caf::exit_msg& exit) { stop(exit.reason); });
    // An actor with no handler at all would end at once.
    return {[](caf::ok_atom) {}};
  }

  /// Children are left only if the supervisor itself was killed.
  void on_exit() override {
    for (const auto& child : std::exchange(children_, {}))
      send_exit(child.running, caf::exit_reason::user_shutdown);
    on_failure_ = nullptr;
    keep_alive_ = nullptr;
  }

private:
  void on_down(const caf::down_msg& down) {
    const auto child = std::ranges::find_if(
        children_, [&down](const supervised& each) { return each.running == down.source; });
    if (child == children_.end())
      return;
    if (stopping_) {
      // One that ends out of turn may be what an earlier one needs in order to finish.
      for (auto other = children_.begin(); other != child; ++other)
        send_exit(other->running, caf::make_error(caf::sec::runtime_error));
      children_.erase(child);
      return stop_next();
    }
    const auto cause = down.reason ? system().render(down.reason) : "it ended unasked";
    if (child->restart && may_restart()) {
      log(log_level::warning, "the {} failed and is restarted: {}", child->name, cause);
      child->running = child->restart();
      return monitor(child->running);
    }
    failure_ = fail(errc::internal, "stopped because its {} failed: {}", child->name, cause);
    children_.erase(child);
    stop(caf::make_error(caf::sec::runtime_error, failure_->message));
  }

  bool may_restart() {
    const auto now = clock().now();
    std::erase_if(restarts_, [now](time_point then) { return now - then > restart_window; });
    restarts_.push_back(now);
    return restarts_.size() <= restarts_per_window;
  }

  void stop(caf::error reason) {
    if (std::exchange(stopping_, true))
      return;
    reason_ = std::move(reason);
    for (const auto& child : children_)
      if (failure_)
        send_exit(child.running, reason_);
    stop_next();
  }

  void stop_next() {
    if (!children_.empty() && !failure_)
      send_exit(children_.front().running, caf::exit_reason::user_shutdown);
    if (!children_.empty())
      return;
    if (failure_ && on_failure_)
      on_failure_(*failure_);
    else if (failure_)
      log(log_level::error, "{}", failure_->message);
    quit(reason_);
  }

  /// Monitors are weak, so CAF would collect a supervisor whose owner has dropped its handle.
  caf::strong_actor_ptr keep_alive_;
  std::vector<supervised> children_;
  std::function<void(const error&)> on_failure_;
  std::vector<time_point> restarts_;
  bool stopping_ = false;
  caf::error reason_;
  std::optional<error> failure_;
};

} // namespace

caf::actor spawn_supervisor(caf::actor_system& system, std::vector<supervised> children,
                            std::function<void(const error&)> on_failure) {
  return system.spawn<supervisor>(std::move(children), std::move(on_failure));
}

} // namespace towpath
