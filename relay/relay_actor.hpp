#pragma once

#include <towpath/relay/fetcher.hpp>
#include <towpath/transports/io_actor.hpp>

#include <caf/mailbox_element.hpp>

namespace towpath::detail::relay {

/// Asks for the relay's state, and for its route to the sender in `about`.
struct report_order {
  relay_metadata about;
  std::function<void(const relay_report&)> then;
};

/// The end of a job on an executor.
struct continuation {
  std::function<void()> then;
};

using relay_actor = transport_user::extend<msg::event<put_order>, msg::event<get_order>,
                                           msg::event<allocate_order>, msg::event<retime_order>,
                                           msg::event<cancel_order>, msg::event<release_order>,
                                           msg::event<drain_order>, msg::event<report_order>,
                                           msg::event<continuation>, msg::event<msg::wakeup>>;

/// A way to a relay's actor from any thread, which may outlive the actor and its system.
class relay_mailbox {
public:
  explicit relay_mailbox(event_delivery delivery) : delivery_(delivery) {}

  void open(const relay_actor& actor);

  /// Waits for posts under way. Later ones are dropped.
  void close();

  /// Unless delivery is scheduled, an idle actor runs on the calling thread.
  template <class Order>
  void post(Order order) {
    deliver(caf::make_mailbox_element(nullptr, caf::make_message_id(), {}, std::move(order)));
  }

private:
  void deliver(caf::mailbox_element_ptr letter);

  event_delivery delivery_;
  std::mutex mutex_;
  std::condition_variable quiet_;
  std::size_t posting_ = 0;
  caf::strong_actor_ptr actor_;
};

struct relay_path {
  std::string name;
  std::shared_ptr<transport> carrier;
  transport_actor io;
};

struct relay_environment {
  /// The best first.
  std::vector<relay_path> paths;
  std::shared_ptr<arena> memory;
  std::uint32_t rank = 0;
  std::shared_ptr<relay_mailbox> mailbox;
  /// The caller keeps these too, so that the actor never has to wait for their threads.
  std::shared_ptr<executor> copier;
  std::shared_ptr<executor> connector;
  /// Asks a sender for a ticket to the named path. It may block until the timeout, and fails with
  /// `no_capable_backend` if the sender does not offer that path.
  std::function<result<channel_ticket>(const relay_metadata&, const std::string&, duration)> attach;
};

/// Starts the actor that owns a relay's tensors in flight, and opens the mailbox to it.
relay_actor spawn_relay(caf::actor_system& system, relay_environment environment);

} // namespace towpath::detail::relay

TOWPATH_LOCAL_MESSAGE(detail::relay::put_order)
TOWPATH_LOCAL_MESSAGE(detail::relay::get_order)
TOWPATH_LOCAL_MESSAGE(detail::relay::allocate_order)
TOWPATH_LOCAL_MESSAGE(detail::relay::retime_order)
TOWPATH_LOCAL_MESSAGE(detail::relay::cancel_order)
TOWPATH_LOCAL_MESSAGE(detail::relay::release_order)
TOWPATH_LOCAL_MESSAGE(detail::relay::drain_order)
TOWPATH_LOCAL_MESSAGE(detail::relay::report_order)
TOWPATH_LOCAL_MESSAGE(detail::relay::continuation)
