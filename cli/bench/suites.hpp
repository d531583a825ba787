#pragma once

#include <towpath/cli/bench/measure.hpp>

// docs/performance.md describes each row.
namespace towpath::cli {

/// Storing, loading and looking up.
result<bench_rows> measure_kv_speed();

/// What a million blocks cost in time and memory, and what an idle node costs.
result<bench_rows> measure_kv_scale();

/// Forks, so it must run before this process has any thread.
result<bench_rows> measure_relay();

} // namespace towpath::cli
