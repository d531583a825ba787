#pragma once

#include <towpath/messages/control.hpp>
#include <towpath/node/life_cycle.hpp>
#include <towpath/node/status/http_server.hpp>

namespace towpath::http {

/// The page, its figures, the metrics and the probes. `ask` gets a status document, and blocks.
route_table node_routes(const std::shared_ptr<const life_cycle>& life,
                        const std::function<result<std::string>(control::scope)>& ask);

} // namespace towpath::http
