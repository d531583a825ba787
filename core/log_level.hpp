#pragma once

namespace towpath {

enum class log_level { debug, info, warning, error, off };

/// Sets the least level that Towpath writes to stderr. It starts as `warning`.
void set_log_level(log_level level);

} // namespace towpath
