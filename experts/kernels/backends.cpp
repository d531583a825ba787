#include <towpath/experts/kernels/backends.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/experts/weights/packing.hpp>

namespace towpath::moe {
namespace {

backend kernel_backend(std::string name, int priority, std::vector<cpu_feature> features,
                       const expert_kernel& kernel) {
  auto needs = backend_constraints::on_devices({device_kind::cpu}, "weights");
  needs.cpu_features = std::move(features);
  backend made{.kind = "experts",
               .name = std::move(name),
               .priority = priority,
               .operations = {{"forward", needs}},
               .implementation = kernel};
  for (const auto format : all_weight_formats)
    made.capabilities.emplace_back(to_string(format));
  return made;
}

} // namespace

result<chosen_kernel> select_kernel(weight_format format, const std::string& name) {
  const backend_call call{
      "experts", "forward", {{"weights", {}}}, {std::string{to_string(format)}}};
  const auto choice = backend_choice::current_or("experts", name);
  auto& registry = backend_registry::global();
  TOWPATH_TRY(chosen, registry.select(call, choice));
  TOWPATH_TRY(functions,
              registry.implementation<expert_kernel>(call, choice.with("experts", chosen->name)));
  return chosen_kernel{chosen->name, functions};
}

std::vector<backend> kernel_backends() {
  std::vector<backend> all{kernel_backend("reference", 0, {}, reference_kernel)};
#if defined(__x86_64__)
  using enum cpu_feature;
  all.push_back(kernel_backend("avx2", 20, {avx2, fma, f16c}, avx2_kernel));
  // Below avx2, and so used only by name, until it has passed its tests on such a processor.
  all.push_back(
      kernel_backend("avx512", 10, {avx512f, avx512bw, avx512_bf16, avx512_vnni}, avx512_kernel));
#endif
  return all;
}

} // namespace towpath::moe
