#include <towpath/cli/commands.hpp>

#include <towpath/cli/output.hpp>
#include <towpath/client/node_admin.hpp>
#include <towpath/core/fail.hpp>

namespace towpath::cli {

status change_experts(const change_options& options) {
  TOWPATH_TRY(count, (options.load ? load_experts
                                   : unload_experts)(options.node, {options.layers, options.ids},
                                                     options.credentials, std::chrono::hours{1}));
  const auto* done = options.load ? "loaded" : "unloaded";
  return print(options.json ? fmt::format("{{\"{}\": {}}}\n", done, count)
                            : fmt::format("{} {} experts\n", done, with_commas(count)));
}

} // namespace towpath::cli
