#pragma once

#include <string_view>

namespace towpath {

enum class cpu_feature { avx2, fma, avx512f, avx512bw, avx512_bf16, avx512_vnni, f16c };

std::string_view to_string(cpu_feature feature);

/// Whether both this processor and the operating system support `feature`.
bool cpu_has(cpu_feature feature);

} // namespace towpath
