// A plugin whose transport refuses to start, and names in its reason the settings that it got.

#include <towpath/core/plugin.hpp>
#include <towpath/transports/transport.hpp>

namespace {

towpath::status register_pigeon() {
  return towpath::register_transport("pigeon", [](const towpath::transport_config& config) {
    std::string reason = "it got";
    for (const auto& [key, value] : config.settings)
      reason.append(" ").append(key).append("=").append(value);
    return towpath::error{towpath::errc::unreachable, reason};
  });
}

} // namespace

const towpath::plugin towpath_plugin{register_pigeon};
