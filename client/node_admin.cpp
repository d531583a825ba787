#include <towpath/client/node_admin.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/node/control_client.hpp>
#include <towpath/node/control_protocol.hpp>

namespace towpath {

result<std::string> node_status(const std::string& address, const std::string& credentials,
                                duration timeout) {
  return call_node(address, {credentials}, control::status_verb,
                   deadline_after(steady_clock::now(), timeout));
}

result<purge_counts> purge_node(const std::string& address, const purge_filter& filter,
                                const std::string& credentials, duration timeout) {
  if (filter.model == "")
    return fail(errc::invalid_argument, "the model to purge is empty; leave it out to mean all");
  TOWPATH_TRY(body, call_node(address, {credentials}, control::purge_verb,
                              deadline_after(steady_clock::now(), timeout),
                              control::encode_purge(filter)));
  return control::decode_purged(body);
}

} // namespace towpath
