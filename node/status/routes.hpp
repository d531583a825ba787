#pragma once

#include <towpath/node/life_cycle.hpp>
#include <towpath/node/status/http_server.hpp>

namespace towpath::http {

/// The page, its figures, the metrics and the probes. `ask` makes a control call, and blocks.
route_table node_routes(const std::shared_ptr<const life_cycle>& life,
                        const std::function<result<std::string>(const char* verb)>& ask);

} // namespace towpath::http
