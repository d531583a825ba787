#pragma once

#include <towpath/transports/transport.hpp>

namespace towpath::detail::experts {

/// A transport that translates expert frames on one channel, and has nothing else.
class frames_only_transport : public transport {
public:
  result<invitation> invite() override { return lacking(); }
  result<channel_id> dial(const channel_ticket&) override { return lacking(); }
  void close(channel_id, const error&) override {}

  result<transfer_report> transfer(channel_id, const transfer_request&,
                                   const std::function<bool()>&) override {
    return lacking();
  }

  result<exposure> expose(channel_id, const tensor_view&) override { return lacking(); }

  status pull(channel_id, const pull_request&, const std::function<bool()>&) override {
    return lacking();
  }

protected:
  static constexpr channel_id only_channel{1};

  static error lacking() {
    return {errc::no_capable_backend, "gRPC carries only Expert Kit's call, to a grpc:// address"};
  }
};

} // namespace towpath::detail::experts
