#pragma once

#include <towpath/node/http/server.hpp>
#include <towpath/node/life_cycle.hpp>

namespace towpath::http {

/// The page, its figures, the metrics and the probes. `ask` makes a control call, and blocks.
route_table node_routes(const std::shared_ptr<const life_cycle>& life,
                        const std::function<result<std::string>(const char* verb)>& ask);

} // namespace towpath::http
