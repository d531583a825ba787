#pragma once

// The only messages that cross processes. Their fields never change, so that two releases can
// always tell each other their versions; what changes is the JSON in `body`.

#include <towpath/messages/signatures.hpp>

#include <caf/actor_system_config.hpp>
#include <caf/meta/type_name.hpp>

#include <cstdint>
#include <string>

namespace towpath {
namespace msg {

struct control_request {
  std::uint32_t version = 0;
  std::string verb;
  std::string body;
};

struct control_reply {
  std::uint32_t version = 0;
  /// An `errc`, or zero for success. After a failure, `body` is the message.
  std::uint16_t code = 0;
  std::string body;
};

template <class Inspector>
typename Inspector::result_type inspect(Inspector& visit, control_request& request) {
  return visit(caf::meta::type_name("control_request"), request.version, request.verb,
               request.body);
}

template <class Inspector>
typename Inspector::result_type inspect(Inspector& visit, control_reply& reply) {
  return visit(caf::meta::type_name("control_reply"), reply.version, reply.code, reply.body);
}

inline void register_wire_types(caf::actor_system_config& config) {
  config.add_message_type<control_request>("towpath::control_request");
  config.add_message_type<control_reply>("towpath::control_reply");
}

} // namespace msg

/// What a node publishes on its control port.
using gateway_actor = caf::typed_actor<msg::call<msg::control_request, msg::control_reply>>;

} // namespace towpath
