#include <towpath/core/cpu.hpp>

#include <array>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace towpath {

std::string_view to_string(cpu_feature feature) {
  constexpr std::array<std::string_view, 7> names{
      "avx2", "fma", "avx512f", "avx512bw", "avx512_bf16", "avx512_vnni", "f16c"};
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
  case cpu_feature::f16c: {
    // Clang 14 has no name for it.
    unsigned features = 0;
    unsigned unused = 0;
    __get_cpuid(1, &unused, &unused, &features, &unused);
    return __builtin_cpu_supports("avx") && (features & bit_F16C) != 0;
  }
  }
#endif
  return false;
}

} // namespace towpath
