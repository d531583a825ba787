#include <towpath/core/cpu.hpp>

#include <array>

namespace towpath {

std::string_view to_string(cpu_feature feature) {
  constexpr std::array<std::string_view, 6> names{"avx2",     "fma",         "avx512f",
                                                  "avx512bw", "avx512_bf16", "avx512_vnni"};
  return names.at(static_cast<std::size_t>(feature));
}

bool cpu_has([[maybe_unused]] cpu_feature feature) {
#if defined(__x86_64__)
  switch (feature) {
  case cpu_feature::avx2:
    return __builtin_cpu_supports("avx2");
  case cpu_feature::fma:
    return __builtin_cpu_supports("fma");
  case cpu_feature::avx512f:
    return __builtin_cpu_supports("avx512f");
  case cpu_feature::avx512bw:
    return __builtin_cpu_supports("avx512bw");
  case cpu_feature::avx512_bf16:
    return __builtin_cpu_supports("avx512bf16");
  case cpu_feature::avx512_vnni:
    return __builtin_cpu_supports("avx512vnni");
  }
#endif
  return false;
}

} // namespace towpath
