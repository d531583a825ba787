#pragma once

#include <towpath/core/result.hpp>
#include <towpath/messages/frame.hpp>
#include <towpath/messages/pull.hpp>
#include <towpath/messages/signatures.hpp>
#include <towpath/messages/transfer_report.hpp>

namespace towpath {
namespace msg {

struct channel_opened {
  channel_id channel{};
};

struct frame_received {
  channel_id channel{};
  frame content;
};

/// A request was not sent, so no reply will come.
struct frame_refused {
  channel_id channel{};
  std::uint64_t call = 0;
  error reason;
};

/// A channel's last event. On the inviting side, the peer can no longer touch the arena.
struct channel_closed {
  channel_id channel{};
  error reason;
};

} // namespace msg

/// An actor that has channels. They close when it ends.
using transport_user =
    caf::typed_actor<msg::event<msg::channel_opened>, msg::event<msg::frame_received>,
                     msg::event<msg::frame_refused>, msg::event<msg::channel_closed>>;

namespace msg {

/// Asks for a ticket to a channel whose events go to `user`.
struct invite {
  transport_user user;
};

struct invited {
  result<channel_ticket> ticket;
};

/// Opens a channel. After the reply, `user` gets `channel_opened` or `channel_closed`.
struct dial {
  channel_ticket ticket;
  transport_user user;
};

struct dialed {
  result<channel_id> channel;
};

struct send_frame {
  channel_id channel{};
  frame content;
};

struct close_channel {
  channel_id channel{};
};

struct pull {
  channel_id channel{};
  std::shared_ptr<pull_request> request;
};

/// The pull has ended, and touches no memory any more.
struct transferred {
  result<transfer_report> report;
};

} // namespace msg

/// The I/O actor of one data path. It also takes its own transport's events.
using transport_actor =
    transport_user::extend<msg::call<msg::invite, msg::invited>, msg::call<msg::dial, msg::dialed>,
                           msg::call<msg::pull, msg::transferred>, msg::event<msg::send_frame>,
                           msg::event<msg::close_channel>>;

} // namespace towpath

TOWPATH_LOCAL_MESSAGE(msg::channel_opened)
TOWPATH_LOCAL_MESSAGE(msg::frame_received)
TOWPATH_LOCAL_MESSAGE(msg::frame_refused)
TOWPATH_LOCAL_MESSAGE(msg::channel_closed)
TOWPATH_LOCAL_MESSAGE(msg::invite)
TOWPATH_LOCAL_MESSAGE(msg::invited)
TOWPATH_LOCAL_MESSAGE(msg::dial)
TOWPATH_LOCAL_MESSAGE(msg::dialed)
TOWPATH_LOCAL_MESSAGE(msg::pull)
TOWPATH_LOCAL_MESSAGE(msg::send_frame)
TOWPATH_LOCAL_MESSAGE(msg::close_channel)
TOWPATH_LOCAL_MESSAGE(msg::transferred)
