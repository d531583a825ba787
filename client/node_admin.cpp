#include <towpath/client/node_admin.hpp>

#include <towpath/control/control_client.hpp>
#include <towpath/control/control_protocol.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>
#include <towpath/kv/limits.hpp>

namespace towpath {
namespace {

result<std::uint64_t> change_experts(const std::string& address,
                                     const control::expert_change& change,
                                     const std::string& credentials, duration timeout) {
  TOWPATH_TRY(body, call_node(address, {credentials}, control::change_experts_verb,
                              deadline_after(steady_clock::now(), timeout),
                              control::encode_expert_change(change)));
  return parse_count(body, 0, UINT64_MAX);
}

} // namespace

result<std::string> node_status(const std::string& address, const std::string& credentials,
                                duration timeout) {
  return call_node(address, {credentials}, control::status_verb,
                   deadline_after(steady_clock::now(), timeout));
}

result<purge_counts> purge_node(const std::string& address, const purge_filter& filter,
                                const std::string& credentials, duration timeout) {
  if (filter.model == "")
    return fail(errc::invalid_argument, "the model to purge is empty; leave it out to mean all");
  if (std::max(filter.model.value_or("").size() / 2, filter.tenant.value_or("").size()) >
      kv::max_name_bytes)
    return fail(errc::invalid_argument, "a name has at most {} bytes", kv::max_name_bytes);
  TOWPATH_TRY(body, call_node(address, {credentials}, control::purge_verb,
                              deadline_after(steady_clock::now(), timeout),
                              control::encode_purge({filter})));
  return control::decode_purged(body);
}

result<std::uint64_t> load_experts(const std::string& address, const expert_selection& which,
                                   const std::string& credentials, duration timeout) {
  return change_experts(address, {true, which.layers, which.ids}, credentials, timeout);
}

result<std::uint64_t> unload_experts(const std::string& address, const expert_selection& which,
                                     const std::string& credentials, duration timeout) {
  return change_experts(address, {false, which.layers, which.ids}, credentials, timeout);
}

} // namespace towpath
