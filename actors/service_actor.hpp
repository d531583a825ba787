#pragma once

#include <towpath/actors/inline_unit.hpp>
#include <towpath/actors/weak_timer.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/time.hpp>
#include <towpath/messages/signatures.hpp>

#include <caf/actor_cast.hpp>
#include <caf/actor_clock.hpp>
#include <caf/actor_system.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/send.hpp>
#include <caf/typed_event_based_actor.hpp>
#include <caf/typed_response_promise.hpp>

#include <set>

namespace towpath {

/// In place of a typed interface, for an actor that talks to other processes.
struct any_messages {
  using base = caf::event_based_actor;
};

/// The base of Towpath's actors. It gives each a name, one timer, and failures with a message.
template <class Interface>
class service_actor : public Interface::base, public never_blocks {
public:
  service_actor(caf::actor_config& config, const char* name)
      : Interface::base(config), name_(name) {
    // CAF's defaults print to stdout, and end an actor for another's stray error.
    this->set_default_handler(caf::drop);
    this->set_error_handler([](caf::scheduled_actor* self, caf::error& stray) {
      log(log_level::debug, "{} ignores {}", self->name(), self->system().render(stray));
    });
    this->set_exception_handler([](caf::scheduled_actor*, std::exception_ptr& thrown) {
      try {
        std::rethrow_exception(thrown);
      } catch (const std::exception& problem) {
        return caf::make_error(caf::sec::runtime_error, std::string{problem.what()});
      } catch (...) {
        return caf::make_error(caf::sec::runtime_error);
      }
    });
  }

  const char* name() const override { return name_; }

protected:
  time_point now() { return this->clock().now(); }

  /// Zero for an anonymous message. Making a promise takes the sender out of the message, so ask
  /// before that.
  caf::actor_id sender_id() { return this->current_sender() ? this->current_sender()->id() : 0; }

  /// Monitors `actor` once, however often it is named, and returns its id. It may be null.
  caf::actor_id watch(const caf::strong_actor_ptr& actor) {
    if (actor && watched_.insert(actor->id()).second)
      this->monitor(actor);
    return actor ? actor->id() : 0;
  }

  caf::actor_id watch_sender() { return watch(this->current_sender()); }
  bool is_watched(caf::actor_id actor) const { return watched_.contains(actor); }

  /// `handler` gets the `caf::down_msg` of each monitored actor. Use it with `watch`.
  template <class Handler>
  void when_down(Handler handler) {
    this->set_down_handler([this, handler](const caf::down_msg& down) {
      watched_.erase(down.source.id());
      handler(down);
    });
  }

  /// Which of `actors` sent the message in hand. The first, if none did.
  template <class Actors>
  std::size_t position_of_sender(const Actors& actors) {
    for (std::size_t at = 1; at < actors.size(); ++at)
      if (actors[at].id() == sender_id())
        return at;
    return 0;
  }

  /// Has a `msg::wakeup` arrive at `when` or earlier. Its handler asks for the next one.
  void wake_by(time_point when) {
    if (armed_ != never && armed_ <= now())
      armed_ = never;
    if (when >= armed_)
      return;
    armed_ = when;
    schedule_wakeup(*this, when);
  }

private:
  const char* name_;
  time_point armed_ = never;
  std::set<caf::actor_id> watched_;
};

} // namespace towpath
