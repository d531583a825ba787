#include <towpath/node/config/plugins.hpp>

#include <towpath/core/backend_registry.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/core/paths.hpp>
#include <towpath/core/plugin.hpp>
#include <towpath/core/text.hpp>
#include <towpath/node/builtin_backends.hpp>

#include <set>

#include <dlfcn.h>

namespace towpath {
namespace {

result<const plugin*> find_entry_point(const std::string& given) {
  TOWPATH_TRY(path, expand_path(given));
  if (path.empty() || path.find('\0') != std::string::npos)
    return fail(errc::invalid_argument, "that is no path");
  // With no slash in it, the loader would search the system's folders instead.
  void* library = ::dlopen((path.starts_with('/') ? path : "./" + path).c_str(), RTLD_NOW);
  if (library == nullptr) // NOLINTNEXTLINE(concurrency-mt-unsafe): each thread has its own.
    return fail(errc::invalid_argument, "it cannot be loaded: {}", ::dlerror());
  const auto* entry = static_cast<const plugin*>(::dlsym(library, "towpath_plugin"));
  if (entry == nullptr)
    return fail(errc::invalid_argument,
                "it does not define towpath_plugin; see <towpath/core/plugin.hpp>");
  if (entry->version != plugin::current_version)
    return fail(errc::invalid_argument,
                "it has the plugin version {}, and this release has {}; build it again",
                entry->version, plugin::current_version);
  return entry;
}

status load(const std::string& path) {
  static std::mutex mutex;
  static std::set<const plugin*> registered;
  TOWPATH_TRY(entry, find_entry_point(path));
  const std::lock_guard lock{mutex};
  if (registered.contains(entry))
    return {};
  entry->attach(backend_registry::global());
  TOWPATH_CHECK(guarded(entry->register_backends));
  registered.insert(entry);
  return {};
}

} // namespace

status load_plugin(const std::string& path) {
  // The built-in backends come first, since a plugin may build on them.
  register_builtin_backends();
  const auto loaded = load(path);
  return loaded ? loaded : about("the plugin " + quote(path), loaded.error());
}

} // namespace towpath
