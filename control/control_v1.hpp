#pragma once

#include <towpath/messages/control.hpp>

// Version 1 of the control protocol, in which requests and replies are verbs and JSON. It is spoken
// with release 0.1, and inside the frames between members.
namespace towpath::control::v1 {

struct call {
  std::uint32_t version = 1;
  std::string verb;
  std::string body;
};

struct answer {
  std::uint32_t version = 1;
  /// An `errc`, or zero for success. After a failure, `body` is the message.
  std::uint16_t code = 0;
  std::string body;
};

/// Fails for a request that this version lacks.
result<call> encode(const request& asked);
result<request> decode(const call& received);

/// The form of a reply depends on what was `asked`.
answer encode(const request& asked, const result<reply>& outcome);
result<reply> decode(const request& asked, const answer& received);

/// Has `serve` answer a call of this version.
void serve(const call& received, const std::function<void(control::call)>& serve,
           std::function<void(answer)> respond);

} // namespace towpath::control::v1
