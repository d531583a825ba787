#include <towpath/node/cluster/advertised_address.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/node/cluster/join_target.hpp>
#include <towpath/transports/net/tcp_socket.hpp>

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <memory>
#include <sstream>

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

namespace towpath {
namespace {

constexpr duration longest_look_ups = std::chrono::seconds{2};

struct own_address {
  std::string host;
  std::string interface;
  unsigned flags = 0;
};

/// Container engines and hypervisors give these interfaces the same address on every machine.
bool serves_containers(std::string_view name) {
  constexpr std::array<std::string_view, 10> prefixes{"docker", "virbr",    "cni",     "podman",
                                                      "lxcbr",  "lxdbr",    "incusbr", "vmnet",
                                                      "kube-",  "nodelocal"};
  // Docker's further networks are "br-" and twelve digits. Shorter names are real bridges.
  return (name.starts_with("br-") && name.size() == 15) ||
         std::ranges::any_of(prefixes, [name](auto each) { return name.starts_with(each); });
}

/// Those of the interfaces that are up, without IPv6's link-local ones.
std::vector<own_address> own_addresses() {
  std::vector<own_address> found;
  ifaddrs* listed = nullptr;
  if (::getifaddrs(&listed) != 0)
    return found;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> interfaces{listed, ::freeifaddrs};
  for (const auto* each = listed; each != nullptr; each = each->ifa_next) {
    const int family = each->ifa_addr != nullptr ? each->ifa_addr->sa_family : AF_UNSPEC;
    if ((family != AF_INET && family != AF_INET6) || (each->ifa_flags & IFF_UP) == 0)
      continue;
    const void* bytes = &reinterpret_cast<const sockaddr_in*>(each->ifa_addr)->sin_addr;
    if (family == AF_INET6)
      bytes = &reinterpret_cast<const sockaddr_in6*>(each->ifa_addr)->sin6_addr;
    std::array<char, INET6_ADDRSTRLEN> text{};
    ::inet_ntop(family, bytes, text.data(), text.size());
    if (const host_port address{text.data()};
        !address.is_loopback() && !address.host.starts_with("fe80:"))
      found.push_back({address.host, each->ifa_name, each->ifa_flags});
  }
  return found;
}

/// Connecting a UDP socket picks a route, and sends nothing. Empty if there is no route.
std::string source_towards(const host_port& peer) {
  sockaddr_in four{.sin_family = AF_INET, .sin_port = htons(peer.port)};
  sockaddr_in6 six{.sin6_family = AF_INET6, .sin6_port = htons(peer.port)};
  const unique_fd probe{
      ::socket(peer.is_ipv6() ? AF_INET6 : AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
  const auto connects = [&](const auto& address) {
    return ::connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
  };
  const bool routed =
      peer.is_ipv6()
          ? ::inet_pton(AF_INET6, peer.host.c_str(), &six.sin6_addr) == 1 && connects(six)
          : ::inet_pton(AF_INET, peer.host.c_str(), &four.sin_addr) == 1 && connects(four);
  return routed ? local_address(probe.get()).host : "";
}

/// Has an entry for each address that is to be joined. Names that do not resolve yet have none.
std::multiset<std::string> sources_towards(const join_target& target) {
  auto peers = target.nodes;
  if (target.etcd)
    for (const auto& url : target.etcd->endpoints)
      peers.insert(url.substr(url.rfind('/') + 1));
  const auto is_late = [deadline = steady_clock::now() + longest_look_ups] {
    return steady_clock::now() >= deadline;
  };
  std::multiset<std::string> sources;
  for (auto each = peers.begin(); each != peers.end() && !is_late(); ++each)
    if (const auto addresses = resolve_name(*parse_address(*each), is_late))
      for (const auto& address : *addresses)
        sources.insert(source_towards(address));
  return sources;
}

/// The interface of IPv4's default route. The kernel lists the best of several first.
std::string default_interface() {
  std::ifstream routes{"/proc/thread-self/net/route"};
  for (std::string line; std::getline(routes, line);) {
    std::istringstream words{line};
    const std::vector<std::string> fields{std::istream_iterator<std::string>{words}, {}};
    if (fields.size() > 7 && fields[1] == "00000000" && fields[7] == "00000000")
      return fields[0];
  }
  return {};
}

} // namespace

result<host_port> advertised_address(const cluster_settings& settings, const host_port& bound) {
  if (!settings.advertise.empty())
    return parse_advertised(settings.advertise, bound.port);
  if (!bound.is_wildcard())
    return bound;
  TOWPATH_TRY(target, parse_join(settings));
  auto candidates = own_addresses();
  // A socket on "::" takes both families, and one on "0.0.0.0" only its own.
  std::erase_if(candidates, [&bound](const own_address& each) {
    return !bound.is_ipv6() && host_port{each.host}.is_ipv6();
  });
  if (candidates.empty())
    return host_port{"127.0.0.1", bound.port};
  const auto sources =
      candidates.size() > 1 ? sources_towards(target) : std::multiset<std::string>{};
  const auto usual = default_interface();
  const auto best = std::ranges::max(candidates, {}, [&](const own_address& each) {
    const bool is_bridge = serves_containers(each.interface);
    const bool leads_out =
        !is_bridge && (each.flags & IFF_LOOPBACK) == 0 && !each.host.starts_with("169.254.");
    return std::tuple{is_bridge ? 0 : sources.count(each.host), leads_out,
                      (each.flags & IFF_RUNNING) != 0, each.interface == usual,
                      !host_port{each.host}.is_ipv6()};
  });
  if (candidates.size() > 1)
    log(log_level::info, "other machines are told the address {} of {}; --advertise names another",
        best.host, best.interface);
  return host_port{best.host, bound.port};
}

} // namespace towpath
