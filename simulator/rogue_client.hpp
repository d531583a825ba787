#pragma once

#include <towpath/node/cluster/membership.hpp>
#include <towpath/simulator/node_parts.hpp>
#include <towpath/simulator/rogue_frame.hpp>

namespace towpath::simulator {

/// Opens a channel to a node with a real ticket, and abuses both the channel and the control port.
class rogue_client {
public:
  enum class target { kv, experts, members };

  explicit rogue_client(const simulated_node& node, target aim = target::kv)
      : run_(node.internals().run), aim_(aim), address_(node.internals().config.listen),
        control_(node.internals().control->make_client({})),
        path_(node.internals().control->network().make_transport({}, {})) {
    path_->start(events_);
    const auto dial = [weak = std::weak_ptr{path_}](const result<channel_ticket>& ticket) {
      if (const auto path = weak.lock(); path && ticket)
        static_cast<void>(path->dial(*ticket));
    };
    if (aim == target::members)
      control_->ask(address_, control::join{peer_version, oldest_peer_version}, default_timeout,
                    [dial](const result<control::peer_ticket>& got) {
                      dial(got ? result<channel_ticket>{got->ticket} : got.error());
                    });
    else
      control_->attach(
          address_,
          {aim == target::kv ? control::service::kv : control::service::experts, {}, "shm"},
          default_timeout, dial);
  }

  rogue_client(const rogue_client&) = delete;
  rogue_client& operator=(const rogue_client&) = delete;
  ~rogue_client() { path_->stop(); }

  /// Returns whether it had a channel to send a frame on.
  bool send_garbage() {
    if (run_.chance(0.2))
      control_->call(address_, rogue_control_request(run_), default_timeout,
                     control::responder{[](const auto&) {}});
    if (events_->channel)
      static_cast<void>(path_->send(*events_->channel, next_frame(*events_->channel)));
    return events_->channel.has_value();
  }

private:
  struct events final : transport_events {
    void on_opened(channel_id opened) override { channel = opened; }
    void on_frame(channel_id, frame) override {}
    void on_closed(channel_id, const error&) override { channel.reset(); }

    std::optional<channel_id> channel;
  };

  frame next_frame(channel_id channel) {
    if (aim_ != target::members)
      return aim_ == target::kv ? rogue_kv_frame(run_) : rogue_expert_frame(run_);
    return std::exchange(has_greeted_, true) ? rogue_member_frame(run_)
                                             : rogue_hello(run_, channel);
  }

  simulation& run_;
  target aim_;
  std::string address_;
  bool has_greeted_ = false;
  std::shared_ptr<control_client> control_;
  std::shared_ptr<transport> path_;
  std::shared_ptr<events> events_ = std::make_shared<events>();
};

} // namespace towpath::simulator
