#pragma once

#include <towpath/transports/rdma/rail_keeper.hpp>
#include <towpath/transports/transport.hpp>

#include <atomic>

namespace towpath::rdma {

/// One channel's life. Its rails are set up over a TCP channel, which stays open to replace those
/// that fail, and to tell each side when the other has gone.
class session {
public:
  /// `exported` is set on the inviting side. `cards` and `side` outlive the session.
  session(const card_list& cards, transport& side, channel_id channel, poller events,
          std::optional<remote_arena> exported);

  /// The side channel's events.
  void on_side_frame(const frame& content);
  void on_side_closed(const error& reason);

  /// Frames that were sent before still get a moment to arrive.
  void end(const error& reason);

  /// Connects, calls `opened`, and delivers frames. Returns why it ended, once the cards have let
  /// go.
  error run(const std::function<void()>& opened, const std::function<void(frame)>& deliver);

  bool is_open();

  /// These two are for a channel that has opened.
  connection& link() { return link_; }
  const rail_keeper::terms& agreed() const { return keeper_->agreed(); }

private:
  status turn(const std::function<void()>& opened, const std::function<void(frame)>& deliver);
  void finish_sending(const std::function<void(frame)>& deliver);
  status tell(const side_message& message);

  transport& side_;
  channel_id channel_;
  connection link_;
  std::unique_ptr<rail_keeper> keeper_;
  std::mutex mutex_;
  std::vector<side_message> mail_;
  std::optional<error> ended_;
  std::atomic<bool> has_opened_{false};
  std::atomic<bool> peer_has_gone_{false};
};

} // namespace towpath::rdma
