#include <towpath/client/backends.hpp>

#include <towpath/node/builtin_backends.hpp>

namespace towpath {

backend_registry& backends() {
  register_builtin_backends();
  return backend_registry::global();
}

} // namespace towpath
