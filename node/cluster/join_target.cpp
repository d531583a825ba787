#include <towpath/node/cluster/join_target.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/paths.hpp>
#include <towpath/core/text.hpp>
#include <towpath/transports/net/tcp_socket.hpp>
#include <towpath/transports/net/waiter.hpp>

namespace towpath {
namespace {

constexpr std::size_t max_addresses = 1024;

result<std::vector<std::string>> parse_addresses(std::string_view list) {
  std::vector<std::string> addresses;
  for (const auto& each : split(list, ',')) {
    if (each.empty())
      continue;
    TOWPATH_TRY(address, parse_address(each));
    if (address.port == 0)
      return fail(errc::invalid_argument, "{} cannot be joined: its port is 0", quote(each));
    addresses.push_back(address.to_string());
  }
  if (addresses.empty() || addresses.size() > max_addresses)
    return fail(errc::invalid_argument, "there must be from 1 to {} addresses to join",
                max_addresses);
  return addresses;
}

} // namespace

result<join_target> parse_join(const cluster_settings& settings) {
  const auto text = trim(settings.join);
  const auto scheme_end = text.find("://");
  if (text.empty())
    return join_target{};
  if (text.find('@') != std::string_view::npos)
    return fail(errc::invalid_argument,
                "a password in the address would show in ps and in logs; give etcd_user, and "
                "etcd_password_file or TOWPATH_ETCD_PASSWORD");
  if (scheme_end == std::string_view::npos) {
    TOWPATH_TRY(nodes, parse_addresses(text));
    return join_target{{nodes.begin(), nodes.end()}};
  }
  const auto scheme = lower_case(text.substr(0, scheme_end));
  if (scheme != "etcd" && scheme != "etcds")
    return fail(errc::invalid_argument, "{} is not etcd:// or etcds://", quote(scheme + "://"));
  std::string rest{text.substr(scheme_end + 3)};
  // People also write a whole URL for each server.
  const auto repeated = text.substr(0, scheme_end + 3);
  for (auto at = rest.find(repeated); at != std::string::npos; at = rest.find(repeated))
    rest.erase(at, repeated.size());
  const auto slash = std::min(rest.find('/'), rest.size());
  TOWPATH_TRY(servers, parse_addresses(std::string_view{rest}.substr(0, slash)));
  etcd_target etcd{.prefix = rest.substr(slash), .user = settings.etcd_user};
  for (const auto& [file, given] : {std::pair{&etcd.ca_file, settings.etcd_ca},
                                    {&etcd.certificate_file, settings.etcd_cert},
                                    {&etcd.key_file, settings.etcd_key},
                                    {&etcd.password_file, settings.etcd_password_file}}) {
    TOWPATH_TRY(path, expand_path(given));
    *file = path;
  }
  if (etcd.prefix.size() <= 1)
    etcd.prefix = "/towpath";
  if (!etcd.prefix.ends_with('/'))
    etcd.prefix += '/';
  const bool tls = scheme == "etcds" || !(etcd.ca_file + etcd.certificate_file).empty();
  for (const auto& server : servers)
    etcd.endpoints.push_back((tls ? "https://" : "http://") + server);
  return join_target{{}, std::move(etcd)};
}

result<std::vector<host_port>> resolve_name(const host_port& name,
                                            const std::function<bool()>& stopped) {
  return addresses_of(name, {nullptr, stopped, steady_clock::now() + default_timeout});
}

} // namespace towpath
