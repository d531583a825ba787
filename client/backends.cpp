#include <towpath/client/backends.hpp>

#include <towpath/client/relay_types.hpp>
#include <towpath/node/builtin_backends.hpp>

namespace towpath {

backend_registry& backends() {
  register_builtin_backends();
  static std::once_flag once;
  std::call_once(once, register_relay_types);
  return backend_registry::global();
}

} // namespace towpath
