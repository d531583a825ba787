// A plugin with two transports. The pigeon refuses to start, and names in its reason the settings
// that it got. The courier works, by leaving everything to tcp.

#include <towpath/core/plugin.hpp>
#include <towpath/transports/forwarding_transport.hpp>

namespace {

using namespace towpath;

result<std::shared_ptr<transport>> make_pigeon(const transport_config& config) {
  std::string reason = "it got";
  for (const auto& [key, value] : config.settings)
    reason.append(" ").append(key).append("=").append(value);
  return error{errc::unreachable, reason};
}

result<std::shared_ptr<transport>> make_courier(const transport_config& config) {
  const auto tcp = make_transport("tcp", config);
  if (!tcp)
    return tcp.error();
  return std::make_shared<forwarding_transport>("courier", *tcp);
}

status register_both() {
  const auto first = register_transport("pigeon", make_pigeon);
  return first ? register_transport("courier", make_courier) : first;
}

} // namespace

const towpath::plugin towpath_plugin{register_both};
