#include <towpath/client/node_dialer.hpp>

#include <towpath/client/backends.hpp>
#include <towpath/control/control_client.hpp>
#include <towpath/control/control_protocol.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/node/data_paths.hpp>
#include <towpath/node/server.hpp>
#include <towpath/transports/net/address.hpp>

namespace towpath {

result<node_dialer> node_dialer::create(std::string credentials, const std::string& require,
                                        bool tls, server* embedded) {
  node_dialer made;
  made.credentials_ = std::move(credentials);
  made.required_ = require.empty() ? backend_choice::current().name_for("transport") : require;
  made.tls_ = tls;
  made.embedded_ = embedded;
  TOWPATH_CHECK(backends().select({"transport", "transfer"},
                                  backend_choice::current_or("transport", require)));
  made.transports_ = usable_transports(tls);
  return made;
}

status node_dialer::check_address(const std::string& address) const {
  if ((embedded_ == nullptr || address != embedded_address) && !socket_path_of(address))
    TOWPATH_CHECK(parse_address(address));
  return {};
}

result<std::string> node_dialer::call(const std::string& address, const char* verb,
                                      time_point deadline, const std::string& request) const {
  return embedded_ != nullptr && address == embedded_address
             ? embedded_->call(verb, deadline, request)
             : call_node(address, {credentials_}, verb, deadline, request);
}

result<channel_ticket> node_dialer::attach(const std::string& address, const char* verb,
                                           const std::string& transport, time_point deadline,
                                           incarnation expected) const {
  // Some containers have a machine id of their own, which must not overrule the user.
  const auto machine = required_ == "shm" && expected == incarnation{} ? "" : machine_id();
  TOWPATH_TRY(body, call(address, verb, deadline,
                         control::encode_ticket_request({expected, transport, machine})));
  TOWPATH_TRY(ticket, control::decode_ticket(body));
  point_at(address, ticket);
  return ticket;
}

result<std::shared_ptr<transport>> node_dialer::make_path(const std::string& name) const {
  transport_config config{.require_tls = tls_};
  if (name != "shm") {
    TOWPATH_TRY(files, credentials::locate(credentials_));
    TOWPATH_TRY(context, tls_context::load(files));
    config.credentials = context;
  }
  return make_transport(name, config);
}

} // namespace towpath
