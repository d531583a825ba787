#pragma once

#include <string_view>

namespace towpath::cli {

/// Tells systemd of a new state, such as "READY=1", if it has started this process and listens.
void notify_service_manager(std::string_view state);

} // namespace towpath::cli
