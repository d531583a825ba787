#pragma once

#include <string>

namespace towpath::http {

/// Prometheus's text format, from what `encode_node_status` gives.
std::string metrics_of(const std::string& node_status);

} // namespace towpath::http
