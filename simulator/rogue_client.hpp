#pragma once

#include <towpath/simulator/node_parts.hpp>
#include <towpath/simulator/rogue_frame.hpp>

namespace towpath::simulator {

/// Opens a channel to a node's leader with a real ticket, and abuses it.
class rogue_client {
public:
  explicit rogue_client(const simulated_node& node)
      : run_(node.internals().run), control_(node.internals().control->make_client({})),
        path_(node.internals().control->network().make_transport({}, {})) {
    path_->start(events_);
    control_->attach(node.internals().config.listen, {.transport = "shm"}, default_timeout,
                     [weak = std::weak_ptr{path_}](const result<channel_ticket>& ticket) {
                       if (const auto path = weak.lock(); path && ticket)
                         static_cast<void>(path->dial(*ticket));
                     });
  }

  rogue_client(const rogue_client&) = delete;
  rogue_client& operator=(const rogue_client&) = delete;
  ~rogue_client() { path_->stop(); }

  void send_garbage() {
    if (events_->channel)
      static_cast<void>(path_->send(*events_->channel, rogue_frame(run_)));
  }

private:
  struct events final : transport_events {
    void on_opened(channel_id opened) override { channel = opened; }
    void on_frame(channel_id, frame) override {}
    void on_closed(channel_id, const error&) override { channel.reset(); }

    std::optional<channel_id> channel;
  };

  simulation& run_;
  std::shared_ptr<control_client> control_;
  std::shared_ptr<transport> path_;
  std::shared_ptr<events> events_ = std::make_shared<events>();
};

} // namespace towpath::simulator
