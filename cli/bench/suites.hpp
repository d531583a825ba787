#pragma once

#include <towpath/cli/bench/measure.hpp>
#include <towpath/cli/commands.hpp>

// docs/performance.md describes each row.
namespace towpath::cli {

/// Storing, loading and looking up.
result<bench_rows> measure_kv_speed(const bench_options& options);

/// What a million blocks cost in time and memory, and what an idle node costs.
result<bench_rows> measure_kv_scale(const bench_options& options);

/// The longest that a lookup takes while nodes with four million blocks join, leave and purge.
result<bench_rows> measure_cluster_stalls(const bench_options& options);

result<bench_rows> measure_disk(const bench_options& options);
result<bench_rows> measure_s3(const bench_options& options);

/// A worker's load into another layout than the blocks were stored from.
result<bench_rows> measure_remote_load(const bench_options& options);
result<bench_rows> measure_layout_change(const bench_options& options);

result<bench_rows> measure_experts(const bench_options& options);

/// Forks, so it must run before this process has any thread.
result<bench_rows> measure_relay(const bench_options& options);

/// Forks too. Without a GPU it names the rows that it skips, and has none.
result<bench_rows> measure_gpu(const bench_options& options);

} // namespace towpath::cli
