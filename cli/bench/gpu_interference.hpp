#pragma once

#include <towpath/cli/bench/measure.hpp>
#include <towpath/core/gpu/device.hpp>

namespace towpath::cli {

/// How a loop of `product`, which stands for an engine, and `transfers` slow each other down. The
/// first row is the loop's speed, and the second that of the transfers, which move `bytes`.
result<bench_rows> measure_interference(gpu::device& hardware, const gpu::matrix_product& product,
                                        const std::function<status()>& transfers,
                                        std::uint64_t bytes);

} // namespace towpath::cli
