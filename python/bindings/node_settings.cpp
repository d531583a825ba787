#include <towpath/python/bindings/common.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/node/config/settings.hpp>

namespace towpath::python {

node_config config_of(const setting_list& given) {
  serve_settings settings;
  for (const auto& [key, values] : given) {
    const auto applied = apply_setting(settings, *unwrap(find_setting(key)), values);
    unwrap(applied ? applied : about(key, applied.error()));
  }
  return settings.node;
}

} // namespace towpath::python
