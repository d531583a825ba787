#include <towpath/cli/commands.hpp>

#include <towpath/cli/output.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/node/config/settings.hpp>

namespace towpath::cli {

status check_config(const std::string& path) {
  serve_settings settings;
  TOWPATH_CHECK(apply_config_file(settings, path));
  if (const auto valid = settings.node.validate(); !valid)
    return about(path, valid.error());
  return print(fmt::format("ok: a node on {} with {} of memory\n", printable(settings.node.listen),
                           format_size(settings.node.memory)));
}

} // namespace towpath::cli
