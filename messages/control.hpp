#pragma once

// What one process asks of another's control port. Each request names the type of its reply.

#include <towpath/core/result.hpp>
#include <towpath/messages/credit.hpp>
#include <towpath/messages/frame.hpp>
#include <towpath/messages/purge_record.hpp>

#include <functional>
#include <memory>
#include <variant>

namespace towpath::control {

/// The reply of a request that can only succeed or fail.
struct done {};

enum class service : std::uint8_t { kv, experts, relay };

/// Asks for a ticket to a channel. `no_capable_backend` means that another transport may work.
struct attach {
  using reply = channel_ticket;
  service wanted = service::kv;
  /// Who must answer. For a node, zero means any run of it.
  incarnation expected{};
  std::string transport;
  /// The client's `machine_id`, if it knows it.
  std::string machine;
};

struct peer_ticket {
  incarnation id{};
  channel_ticket ticket;
};

/// Asks for a ticket to the channel between two members.
struct join {
  using reply = peer_ticket;
  /// The range of the cluster protocol that the sender speaks.
  std::uint16_t version = 0;
  std::uint16_t oldest = 0;
};

/// A node passes a request for the cluster on to all members, each for itself.
enum class scope : std::uint8_t { cluster, node };

struct get_status {
  /// The document that `towpath status --json` prints.
  using reply = std::string;
  scope reach = scope::cluster;
};

struct purge {
  using reply = purge_counts;
  scope reach = scope::cluster;
  /// Only a member says when it was made.
  purge_record record;
};

struct expert_host_entry {
  /// Empty for the node that was asked.
  std::string address;
  std::string model;
};

struct list_expert_hosts {
  using reply = std::vector<expert_host_entry>;
  scope reach = scope::cluster;
};

/// The lists are as in an `expert_selection`.
struct change_experts {
  using reply = std::uint64_t;
  bool load = true;
  std::string layers;
  std::string ids;
};

/// Names one of the caller's actors at one of the node's shared credit pools.
struct credit_holder {
  std::string pool;
  std::uint64_t actor = 0;
};

// These stand for the messages of a `credit_pool_actor`.
struct acquire_credit {
  using reply = credit;
  credit_holder holder;
  std::uint64_t size = 1;
  duration timeout{};
  when_hung if_hung{};
  std::uint64_t tag = 0;
};

struct release_credit {
  using reply = done;
  credit_holder holder;
  lease_id lease{};
};

struct cancel_acquire {
  using reply = done;
  credit_holder holder;
  std::uint64_t tag = 0;
};

struct renew_credits {
  using reply = done;
  credit_holder holder;
};

struct get_credit_stats {
  using reply = credit_pool_stats;
  credit_holder holder;
};

/// The holder has ended.
struct revoke_credits {
  using reply = done;
  credit_holder holder;
};

using request =
    std::variant<attach, join, get_status, purge, list_expert_hosts, change_experts, acquire_credit,
                 release_credit, cancel_acquire, renew_credits, get_credit_stats, revoke_credits>;

using reply = std::variant<done, channel_ticket, peer_ticket, std::string, purge_counts,
                           list_expert_hosts::reply, std::uint64_t, credit, credit_pool_stats>;

/// A reply as the type that `Request` names.
template <class Request>
result<typename Request::reply> reply_to(result<reply> answer) {
  if (!answer)
    return answer.error();
  if (auto* value = std::get_if<typename Request::reply>(&*answer))
    return std::move(*value);
  return error{errc::protocol, "the reply does not fit the request"};
}

/// Answers one request, exactly once: if all copies are dropped unused, it answers with an error.
class responder {
public:
  responder() = default;
  explicit responder(std::function<void(result<reply>)> deliver)
      : state_(std::make_shared<state>(std::move(deliver))) {}

  void operator()(result<reply> answer) const { state_->answer(std::move(answer)); }

  template <class T>
  void operator()(result<T> answer) const {
    state_->answer(answer ? result<reply>{std::move(*answer)} : answer.error());
  }

private:
  struct state {
    explicit state(std::function<void(result<reply>)> to) : deliver(std::move(to)) {}
    state(const state&) = delete;
    state& operator=(const state&) = delete;
    ~state() { answer(error{errc::peer_lost, "it is stopping"}); }

    void answer(result<reply> outcome) {
      if (const auto once = std::exchange(deliver, nullptr))
        once(std::move(outcome));
    }

    std::function<void(result<reply>)> deliver;
  };

  std::shared_ptr<state> state_;
};

/// Tells apart the connections of one control port. Never reused.
enum class caller_id : std::uint64_t {};

/// A request as a node or a relay gets it.
struct call {
  request content;
  responder respond;
  caller_id caller{};
};

/// The caller's connection has ended.
struct caller_lost {
  caller_id caller{};
};

/// What is behind a control port. Both run on any thread, and must not block.
struct handler {
  std::function<void(call)> on_call;
  /// May be empty.
  std::function<void(caller_lost)> on_lost;
};

} // namespace towpath::control
