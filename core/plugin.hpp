#pragma once

#include <towpath/core/result.hpp>

namespace towpath {

class backend_registry;

namespace detail {
/// Makes `backend_registry::global()` return `host` in the caller's copy of Towpath's libraries.
void use_registry_of_host(backend_registry& host);
} // namespace detail

/// The entry point of a shared library that the setting `plugin` names. The library defines
///
///     const towpath::plugin towpath_plugin{register_my_tier};
///
/// and its function registers tiers or transports with the same calls as a program would.
struct plugin {
  /// It rises whenever a type that passes between a node and a plugin changes its layout.
  static constexpr std::uint32_t current_version = 4;

  constexpr explicit plugin(status (*function)()) noexcept : register_backends(function) {}

  /// Internal. The version stays the first member in every release.
  std::uint32_t version = current_version;
  /// Internal. The libraries are static, so a plugin would otherwise fill a registry of its own.
  void (*attach)(backend_registry&) = detail::use_registry_of_host;
  status (*register_backends)();
};

} // namespace towpath

extern "C" [[gnu::visibility("default")]] const towpath::plugin towpath_plugin;
