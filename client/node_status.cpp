#include <towpath/client/node_status.hpp>

#include <towpath/node/control_client.hpp>
#include <towpath/node/control_protocol.hpp>

namespace towpath {

result<std::string> node_status(const std::string& address, const std::string& credentials,
                                duration timeout) {
  return call_node(address, {credentials}, control::status_verb,
                   deadline_after(steady_clock::now(), timeout));
}

} // namespace towpath
