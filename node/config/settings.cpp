#include <towpath/node/config/settings.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/paths.hpp>
#include <towpath/core/setting_values.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/kv/footprint.hpp>
#include <towpath/node/builtin_backends.hpp>

#include <algorithm>
#include <charconv>

namespace towpath {
namespace {

result<std::uint64_t> parse_clients(std::string_view text) {
  return parse_count(text, 1, 65536);
}

result<unsigned> parse_mode(std::string_view text) {
  const auto digits = text.substr(text.starts_with("0o") ? 2 : 0);
  unsigned mode = 0;
  const auto [end, failure] = std::from_chars(digits.begin(), digits.end(), mode, 8);
  if (failure != std::errc{} || end != digits.end())
    return fail(errc::invalid_argument, "{} is not an octal mode like 660", quote(text));
  return mode;
}

status set_logging(serve_settings& into, const std::string& text) {
  const std::vector<std::string> names{"debug", "info", "warning", "error", "off"};
  const auto found = std::ranges::find(names, lower_case(text));
  if (found == names.end())
    return fail(errc::invalid_argument, "{} is not one of {}", quote(text), join(names));
  into.logging = static_cast<log_level>(found - names.begin());
  return {};
}

template <auto Member, auto Parse>
constexpr auto set = set_member<Parse, &serve_settings::node, Member>;

template <auto Member, auto Parse>
constexpr auto set_experts =
    set_member<Parse, &serve_settings::node, &node_config::experts, Member>;

template <auto Member>
constexpr auto set_cluster =
    set_member<parse_text, &serve_settings::node, &node_config::cluster, Member>;

result<int> parse_index(std::string_view text) {
  TOWPATH_TRY(number, parse_count(text, 0, 65535));
  return static_cast<int>(number);
}

template <auto Member>
constexpr auto set_rdma =
    set_member<parse_index, &serve_settings::node, &node_config::rdma, Member>;

status set_rdma_devices(serve_settings& into, const std::vector<std::string>& items) {
  into.node.rdma.device = join(items, ",");
  return {};
}

status set_join(serve_settings& into, const std::vector<std::string>& items) {
  into.node.cluster.join = join(items, ",");
  return {};
}

result<std::uint64_t> parse_offer(std::string_view text) {
  const auto size = parse_size(text);
  return size && *size == 0 ? fail(errc::invalid_argument, "the size is zero") : size;
}

status set_log_format(serve_settings& into, const std::string& text) {
  into.json_logs = lower_case(text) == "json";
  if (!into.json_logs && lower_case(text) != "text")
    return fail(errc::invalid_argument, "{} is neither text nor json", quote(text));
  return {};
}

template <auto Member>
status set_selection(serve_settings& into, const std::string& text) {
  into.node.experts.selection.*Member = text;
  return text.empty() ? fail(errc::invalid_argument, "the list is empty; for that, write none")
                      : status{};
}

status set_memory(serve_settings& into, const std::string& text) {
  into.memory_was_given = true;
  return set<&node_config::memory, parse_size>(into, text);
}

/// A host's memory is for its weights, unless it is told to cache too.
status set_checkpoint(serve_settings& into, const std::string& text) {
  TOWPATH_TRY(path, expand_path(text));
  into.node.experts.checkpoint = path;
  into.node.memory = into.memory_was_given ? into.node.memory : 4 * mib;
  return text.empty() ? fail(errc::invalid_argument, "the path is empty") : status{};
}

status set_plugins(serve_settings& into, const std::vector<std::string>& items) {
  into.node.plugins = items;
  return {};
}

/// A value or a list replaces all of an earlier value or list, so that flags beat the file.
void assign(std::map<std::string, std::string>& settings, const std::string& key,
            const std::string& value) {
  const auto base = key.ends_with(".0") ? key.substr(0, key.size() - 2) : key;
  settings.erase(base);
  for (std::size_t at = 0; settings.erase(fmt::format("{}.{}", base, at)) != 0;)
    ++at;
  settings[key] = value;
}

status set_in_tier(tier_settings& tier, const std::string& key, const std::string& text) {
  if (key == "size") {
    TOWPATH_TRY(size, parse_size(text));
    tier.size = size;
  } else if (key == "wait") {
    TOWPATH_TRY(wait, parse_duration(text));
    tier.wait = wait;
  } else if (key == "filter") {
    TOWPATH_TRY(filter, parse_switch(text));
    tier.only_reused = filter;
  } else {
    assign(tier.settings, key, text);
  }
  return {};
}

status set_tiers(serve_settings& into, const std::vector<std::string>& items) {
  auto& tiers = into.node.tiers;
  for (const auto& item : items) {
    const auto path = item.substr(0, item.find('='));
    const auto dot = path.find('.');
    if (path == item || dot == std::string::npos)
      return fail(errc::invalid_argument,
                  "{} is not like NAME.KEY=VALUE, nor a key of a table [tier.NAME]", quote(path));
    const auto name = path.substr(0, dot);
    const auto known = std::ranges::find(tiers, name, &tier_settings::name);
    auto& tier = known != tiers.end() ? *known : tiers.emplace_back(tier_settings{name});
    if (auto done = set_in_tier(tier, path.substr(dot + 1), item.substr(path.size() + 1)); !done)
      return about(printable(path), done.error());
  }
  return {};
}

status set_transport_settings(serve_settings& into, const std::vector<std::string>& items) {
  for (const auto& item : items) {
    const auto equals = item.find('=');
    if (equals == std::string::npos || equals == 0)
      return fail(errc::invalid_argument, "{} is not like KEY=VALUE",
                  quote(item.substr(0, equals)));
    assign(into.node.transport_settings, item.substr(0, equals), item.substr(equals + 1));
  }
  return {};
}

result<std::uint32_t> parse_port(std::string_view text) {
  TOWPATH_TRY(port, parse_count(text, 0, UINT16_MAX));
  return static_cast<std::uint32_t>(port);
}

result<std::uint64_t> parse_quota(std::string_view text) {
  if (lower_case(text) == "none")
    return std::uint64_t{0};
  TOWPATH_TRY(size, parse_size(text));
  if (size < kv::footprint(1))
    return fail(
        errc::invalid_argument,
        "a quota of {} holds no block; give it a unit, like 4GiB, or write none for no limit",
        format_size(size));
  return size;
}

status set_tenant_quota(serve_settings& into, const std::string& text) {
  TOWPATH_TRY(size, parse_quota(text));
  into.node.quotas["memory"].each = size;
  return {};
}

status set_quotas(serve_settings& into, const std::vector<std::string>& items) {
  constexpr std::string_view named = "tenants.";
  for (const auto& item : items) {
    // A salt may have an = in it, as base64 does, and a size has none.
    const auto path = item.substr(0, item.rfind('='));
    const auto dot = path.find('.');
    const auto key = dot == std::string::npos ? "" : path.substr(dot + 1);
    if (path == item || (key != "default" && !key.starts_with(named)))
      return fail(errc::invalid_argument,
                  "{} is not like TIER.default=SIZE or TIER.tenants.NAME=SIZE, nor a key of the "
                  "tables [quota.TIER] and [quota.TIER.tenants]",
                  quote(path));
    const auto size = parse_quota(item.substr(path.size() + 1));
    if (!size)
      return about(printable(path), size.error());
    auto& limits = into.node.quotas[path.substr(0, dot)];
    (key == "default" ? limits.each : limits.tenants[key.substr(named.size())]) = *size;
  }
  return {};
}

std::vector<setting> node_settings() {
  return {
      {"listen", "HOST:PORT", "The control port; port 0 picks a free one (127.0.0.1:7411)",
       set<&node_config::listen, parse_text>},
      {"data_port", "PORT", "The first of five TCP ports for data between machines (free ones)",
       set<&node_config::data_port, parse_port>},
      {"join", "ADDRESSES",
       "Nodes to join, as HOST:PORT,..., or etcd as etcd://HOST:PORT,.../PREFIX", nullptr,
       set_join},
      {"advertise", "HOST[:PORT]", "What other machines reach this node by (where it listens)",
       set_cluster<&cluster_settings::advertise>},
      {"etcd_ca", "FILE", "The authority of etcd's certificate; turns TLS on",
       set_cluster<&cluster_settings::etcd_ca>},
      {"etcd_cert", "FILE", "The certificate to show etcd",
       set_cluster<&cluster_settings::etcd_cert>},
      {"etcd_key", "FILE", "That certificate's key", set_cluster<&cluster_settings::etcd_key>},
      {"etcd_user", "NAME", "The user to log in to etcd as",
       set_cluster<&cluster_settings::etcd_user>},
      {"etcd_password_file", "FILE", "A file with that user's password (TOWPATH_ETCD_PASSWORD)",
       set_cluster<&cluster_settings::etcd_password_file>},
      {"http", "HOST:PORT", "Serve a status page, /metrics, /livez and /readyz to anyone there",
       set<&node_config::http, parse_url>},
      {"http_hide_tenants", "BOOL", "Show only a digest of each tenant there (false)",
       set<&node_config::http_hide_tenants, parse_switch>},
      {"grpc", "HOST:PORT", "Serve the experts to anyone there, with Expert Kit's gRPC call",
       set<&node_config::grpc, parse_url>},
      {"memory", "SIZE", "The size of the memory tier (1GiB, or 4MiB with --experts)", set_memory},
      {"policy", "NAME", "The eviction policy: learned or lru (learned)",
       set<&node_config::policy, parse_text>},
      {"ttl", "TIME", "How long after its write a block expires (never)",
       set<&node_config::ttl, parse_duration>},
      {"tier", "NAME.KEY=VALUE", "A setting of any registered tier, such as its size; repeat it",
       nullptr, set_tiers, true},
      {"transport_settings", "KEY=VALUE",
       "A setting that is passed on to the transports; repeat it", nullptr, set_transport_settings,
       true},
      {"tenant_quota", "SIZE", "The most that each tenant may have in memory (none)",
       set_tenant_quota},
      {"quota", "TIER.KEY=SIZE",
       "A quota in any tier, as TIER.default or TIER.tenants.NAME; repeat it", nullptr, set_quotas,
       true},
      {"plugin", "FILE", "A shared library that adds tiers or transports; repeat it for several",
       nullptr, set_plugins},
      {"experts", "CHECKPOINT", "Host the experts of this folder, GGUF file or hub name",
       set_checkpoint},
      {"experts_layers", "LIST", "Only those of these layers, like 0-11,20 (all)",
       set_selection<&expert_selection::layers>},
      {"experts_ids", "LIST", "Only those with these ids, like 0-63 (all)",
       set_selection<&expert_selection::ids>},
      {"experts_quantize", "FORMAT", "Quantise them to int8 or int4 as they load (none)",
       set_experts<&expert_settings::quantize, parse_text>},
      {"experts_kernel", "NAME", "The kernel to compute with (the best)",
       set_experts<&expert_settings::kernel, parse_text>},
      {"experts_threads", "N", "How many threads compute (the CPU quota)",
       set_experts<&expert_settings::threads, parse_number>},
      {"experts_name", "NAME", "The model's name for clients (the folder's)",
       set_experts<&expert_settings::name, parse_text>},
      {"experts_memory", "SIZE", "Offer this much, and let the cluster pick the experts",
       set_experts<&expert_settings::memory, parse_offer>},
      {"experts_replicas", "N", "How many hosts the cluster gives each expert to (2)",
       set_experts<&expert_settings::replicas, parse_number>},
      {"socket", "PATH", "The Unix socket for shared memory (an abstract one)",
       set<&node_config::socket, expand_path>},
      {"socket_mode", "MODE", "That socket's permissions, in octal (600)",
       set<&node_config::socket_mode, parse_mode>},
      {"credentials", "DIR", "The folder of the cluster's credentials, made on first use",
       set<&node_config::credentials, expand_path>},
      {"tls", "BOOL", "Encrypt data over tcp, and use no RDMA (false)",
       set<&node_config::tls, parse_switch>},
      {"rdma_device", "NAME,...", "The RDMA cards to use (the fastest and nearest)", nullptr,
       set_rdma_devices},
      {"rdma_port", "N", "Their port (the first that is active)", set_rdma<&rdma_settings::port>},
      {"rdma_gid_index", "N", "Their GID (RoCE v2, with an address that routes)",
       set_rdma<&rdma_settings::gid_index>},
      {"rdma_traffic_class", "N", "The traffic class, which is four times the DSCP value (0)",
       set_rdma<&rdma_settings::traffic_class>},
      {"rdma_service_level", "N", "InfiniBand's service level (0)",
       set_rdma<&rdma_settings::service_level>},
      {"rdma_pkey_index", "N", "The index of the partition key (0)",
       set_rdma<&rdma_settings::pkey_index>},
      {"lease_timeout", "TIME", "How long a silent client keeps its leases (3s)",
       set<&node_config::lease_timeout, parse_duration>},
      {"max_clients", "N", "The most clients connected at once (256)",
       set<&node_config::max_clients, parse_clients>},
      {"client_write_limit", "SIZE",
       "The most that one client may be writing (half the memory, at least 256MiB)",
       set<&node_config::client_write_limit, parse_size>},
      {"drain_timeout", "TIME",
       "How long a stop waits for other nodes to take its blocks and experts (30s)",
       set_member<parse_duration, &serve_settings::drain_timeout>},
      {"log_format", "FORMAT", "text or json (text)", set_log_format},
      {"log_level", "LEVEL", "debug, info, warning, error or off (info)", set_logging},
  };
}

/// Makes a setting of one member of `node_config` a setting of the node.
template <class Part>
setting within(Part node_config::*member, const setting_of<Part>& inner) {
  const auto forward = [member](const auto& parse) {
    return [member, parse](serve_settings& into, const auto& given) {
      return parse(into.node.*member, given);
    };
  };
  setting made{inner.key, inner.value_name, inner.help};
  if (inner.parse_list)
    made.parse_list = forward(inner.parse_list);
  else
    made.parse = forward(inner.parse);
  return made;
}

} // namespace

std::string flag_of(const setting& which) {
  auto dashed = "--" + std::string{which.key};
  std::ranges::replace(dashed, '_', '-');
  return dashed;
}

status apply_setting(serve_settings& into, const setting& which,
                     const std::vector<std::string>& values) {
  if (which.parse_list)
    TOWPATH_CHECK(which.parse_list(into, values));
  else if (values.size() != 1)
    return fail(errc::invalid_argument, "must be one value, not a list");
  else
    TOWPATH_CHECK(which.parse(into, values[0]));
  auto so_far = into.node;
  // A tier's plugin or its other keys may follow, and a flag may replace the file's plugins.
  so_far.tiers.clear();
  so_far.plugins.clear();
  // So may the tier that a quota is for, and the ports that the data's must keep clear of.
  so_far.quotas.clear();
  so_far.data_port = 0;
  for_each_short_form([&so_far](auto member, const auto& form) {
    if (form.assume_the_rest != nullptr)
      form.assume_the_rest(so_far.*member);
  });
  if (!so_far.grpc.empty() && so_far.experts.checkpoint.empty())
    so_far.experts.checkpoint = "may follow";
  return so_far.validate();
}

result<const setting*> find_setting(std::string_view key) {
  const auto settings = all_settings();
  if (const auto found = std::ranges::find(settings, key, &setting::key); found != settings.end())
    return &*found;
  std::vector<std::string> known;
  known.reserve(settings.size());
  for (const auto& each : settings)
    known.emplace_back(each.key);
  return fail(errc::invalid_argument, "unknown key {}; did you mean {}?", quote(key),
              quote(nearest(key, known)));
}

std::span<const setting> all_settings() {
  static const auto settings = [] {
    auto all = node_settings();
    for_each_short_form([&all](auto member, const auto& form) {
      for (const auto& each : form.settings)
        all.insert(std::ranges::find(all, "tier", &setting::key), within(member, each));
    });
    return all;
  }();
  return settings;
}

} // namespace towpath
