#pragma once

// The control messages as CAF's network layer carries them. docs/formats.md describes them.

#include <towpath/control/control_v1.hpp>

#include <caf/error.hpp>
#include <caf/meta/load_callback.hpp>
#include <caf/meta/type_name.hpp>

namespace towpath {

template <class Inspector>
auto inspect(Inspector& visit, channel_ticket& x) {
  return visit(x.transport, x.address, x.secret);
}

template <class Inspector>
auto inspect(Inspector& visit, purged_tier& x) {
  return visit(x.name, x.blocks);
}

template <class Inspector>
auto inspect(Inspector& visit, credit& x) {
  return visit(x.lease, x.position, x.size);
}

} // namespace towpath

namespace towpath::control {

/// A port lists this in its handshake. One that lists nothing speaks version 1 alone.
inline constexpr const char* version_name = "towpath.control.2";

/// A reply on its way. Its code is zero after a success.
template <class Reply>
struct answer {
  error failure{errc{}};
  Reply value{};
};

/// A type's name on the wire, after `version_name` and a dot.
template <class Message>
inline constexpr const char* name_of = nullptr;

#define TOWPATH_WIRE_NAME(name, ...)                                                               \
  template <>                                                                                      \
  inline constexpr const char* name_of<__VA_ARGS__> = name;

// NOLINTBEGIN(bugprone-macro-parentheses)
#define TOWPATH_WIRE_TYPE(type, ...)                                                               \
  TOWPATH_WIRE_NAME(#type, type)                                                                   \
  template <class Inspector>                                                                       \
  auto inspect(Inspector& visit, [[maybe_unused]] type& x) {                                       \
    return visit(caf::meta::type_name(#type) __VA_OPT__(, ) __VA_ARGS__);                          \
  }
// NOLINTEND(bugprone-macro-parentheses)

TOWPATH_WIRE_TYPE(credit_holder, x.pool, x.actor)
TOWPATH_WIRE_TYPE(expert_host_entry, x.address, x.model)

TOWPATH_WIRE_TYPE(attach, x.wanted, x.expected, x.transport, x.machine)
TOWPATH_WIRE_TYPE(join, x.version, x.oldest)
TOWPATH_WIRE_TYPE(get_status, x.reach)
TOWPATH_WIRE_NAME("purge", purge)
TOWPATH_WIRE_TYPE(list_expert_hosts, x.reach)
TOWPATH_WIRE_TYPE(change_experts, x.load, x.layers, x.ids)
TOWPATH_WIRE_TYPE(acquire_credit, x.holder, x.size, x.timeout, x.if_hung, x.tag)
TOWPATH_WIRE_TYPE(release_credit, x.holder, x.lease)
TOWPATH_WIRE_TYPE(cancel_acquire, x.holder, x.tag)
TOWPATH_WIRE_TYPE(renew_credits, x.holder)
TOWPATH_WIRE_TYPE(get_credit_stats, x.holder)
TOWPATH_WIRE_TYPE(revoke_credits, x.holder)

TOWPATH_WIRE_TYPE(done, )
TOWPATH_WIRE_NAME("ticket", channel_ticket)
TOWPATH_WIRE_TYPE(peer_ticket, x.id, x.ticket)
TOWPATH_WIRE_NAME("status", std::string)
TOWPATH_WIRE_NAME("purge_counts", purge_counts)
TOWPATH_WIRE_NAME("expert_hosts", list_expert_hosts::reply)
TOWPATH_WIRE_NAME("count", std::uint64_t)
TOWPATH_WIRE_NAME("credit", credit)
TOWPATH_WIRE_NAME("credit_stats", credit_pool_stats)

#undef TOWPATH_WIRE_TYPE
#undef TOWPATH_WIRE_NAME

/// CAF knows no `std::optional`, so each name of the filter has a flag.
template <class Inspector>
auto inspect(Inspector& visit, purge& x) {
  auto& filter = x.record.filter;
  std::pair model{filter.model.has_value(), filter.model.value_or("")};
  std::pair tenant{filter.tenant.has_value(), filter.tenant.value_or("")};
  std::int64_t made_at = x.record.made_at.time_since_epoch().count();
  return visit(x.reach, model, tenant, made_at, caf::meta::load_callback([&]() -> caf::error {
                 filter = {model.first ? std::optional{model.second} : std::nullopt,
                           tenant.first ? std::optional{tenant.second} : std::nullopt};
                 x.record.made_at = wall_time{std::chrono::milliseconds{made_at}};
                 return {};
               }));
}

template <class Inspector, class Reply>
auto inspect(Inspector& visit, answer<Reply>& x) {
  // The pool's actor marks its figures as local, and CAF would then leave them out.
  if constexpr (std::is_same_v<Reply, credit_pool_stats>)
    return visit(x.failure.code, x.failure.message, x.value.used, x.value.quarantined,
                 x.value.leases, x.value.waiting);
  else
    return visit(x.failure.code, x.failure.message, x.value);
}

namespace v1 {

template <class Inspector>
auto inspect(Inspector& visit, call& x) {
  return visit(x.version, x.verb, x.body);
}

template <class Inspector>
auto inspect(Inspector& visit, answer& x) {
  return visit(x.version, x.code, x.body);
}

} // namespace v1
} // namespace towpath::control
