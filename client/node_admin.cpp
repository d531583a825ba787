#include <towpath/client/node_admin.hpp>

#include <towpath/client/client_setup.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/process_setup.hpp>

namespace towpath {
namespace {

template <class Request>
auto ask(const std::string& address, const std::string& credentials, const Request& request,
         duration timeout) {
  return guarded_open(
      [&] { return make_control_client({credentials})->ask(address, request, timeout); });
}

} // namespace

result<std::string> node_status(const std::string& address, const std::string& credentials,
                                duration timeout) {
  return ask(address, credentials, control::get_status{}, timeout);
}

result<purge_counts> purge_node(const std::string& address, const purge_filter& filter,
                                const std::string& credentials, duration timeout) {
  TOWPATH_TRY(request, purge_request(filter));
  return ask(address, credentials, request, timeout);
}

result<std::uint64_t> load_experts(const std::string& address, const expert_selection& which,
                                   const std::string& credentials, duration timeout) {
  return ask(address, credentials, control::change_experts{true, which.layers, which.ids}, timeout);
}

result<std::uint64_t> unload_experts(const std::string& address, const expert_selection& which,
                                     const std::string& credentials, duration timeout) {
  return ask(address, credentials, control::change_experts{false, which.layers, which.ids},
             timeout);
}

} // namespace towpath
