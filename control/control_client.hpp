#pragma once

#include <towpath/control/node_address.hpp>
#include <towpath/messages/control.hpp>
#include <towpath/transports/net/tls.hpp>

#include <future>

namespace towpath {

class control_endpoint;

/// Makes calls on the control ports of nodes and relays. Thread-safe. Destroying it ends the calls
/// under way with an error, and does not wait for that.
class control_client {
public:
  /// The address of `control_options::local`.
  static constexpr const char* local_address = "embedded";

  virtual ~control_client() = default;

  /// Never blocks. `then` runs by the timeout, on any thread but never inside this call, and must
  /// not block. Calls to one address arrive in order.
  virtual void call(const std::string& address, control::request request, duration timeout,
                    control::responder then) = 0;

  /// The same, with a `then` that takes a `result<Request::reply>`.
  template <class Request, class Then>
  void ask(const std::string& address, Request request, duration timeout, Then then) {
    call(address, std::move(request), timeout,
         control::responder{[then = std::move(then)](result<control::reply> answer) {
           then(control::reply_to<Request>(std::move(answer)));
         }});
  }

  /// The same, for a thread that may block.
  template <class Request>
  result<typename Request::reply> ask(const std::string& address, Request request,
                                      duration timeout) {
    const auto answer = std::make_shared<std::promise<result<typename Request::reply>>>();
    ask(address, std::move(request), timeout,
        [answer](auto reply) { answer->set_value(std::move(reply)); });
    return answer->get_future().get();
  }

  /// Asks for a ticket, and makes it lead to the peer from where we are.
  void attach(const std::string& address, control::attach request, duration timeout,
              std::function<void(result<channel_ticket>)> then) {
    ask(address, std::move(request), timeout,
        [address, then = std::move(then)](result<channel_ticket> ticket) {
          if (ticket)
            point_at(address, *ticket);
          then(std::move(ticket));
        });
  }
};

struct control_options {
  /// The folder of the credentials. Empty means the default one.
  std::string credentials;
  /// Set if they have been read already.
  std::optional<tls_context> loaded;
  /// A node in this process, which is reached with no connection.
  std::shared_ptr<control_endpoint> local;
  /// Keeps connections open while they are idle or silent, for what a node ties to them.
  bool keep_connections = false;
};

/// A client in the process's `control_system`. It speaks version 1 to a peer that knows no other.
std::shared_ptr<control_client> make_control_client(control_options options);

} // namespace towpath
