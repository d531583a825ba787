#include <towpath/experts/kernels/backends.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/experts/weights/packing.hpp>

#include <climits>

namespace towpath::detail::experts {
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

/// Below the others, and so used only by name: a host's GPU may be meant for an engine.
backend cuda_kernel_backend() {
  // The first whose tensor cores have bfloat16.
  const backend_constraints needs{.least_compute_capability = 80,
                                  .probe = gpu::probe_for(gpu::library::cublas)};
  return {.kind = "experts",
          .name = "cuda",
          .priority = -10,
          .capabilities = {std::string{to_string(weight_format::bf16)}},
          .operations = {{"forward", needs}},
          .implementation = expert_kernel{.version = 1, .on_gpu = true}};
}

} // namespace

result<chosen_kernel> select_kernel(std::optional<weight_format> format, const std::string& name) {
  // A GPU is opened, and asked what it is, only if nothing else stands against its kernel.
  backend_call call{"experts", "forward", {{"weights", {}}}, {}, INT_MAX};
  if (format)
    call.capabilities.emplace_back(to_string(*format));
  const auto choice = backend_choice::current_or("experts", name);
  auto& registry = backend_registry::global();
  TOWPATH_TRY(best, registry.select(call, choice));
  if (best->operations.at("forward").least_compute_capability != 0) {
    TOWPATH_TRY(way, gpu::open({device_kind::cuda}));
    call.compute_capability = way->hardware().compute_capability();
  }
  TOWPATH_TRY(chosen, registry.select(call, choice));
  TOWPATH_TRY(functions,
              registry.implementation<expert_kernel>(call, choice.with("experts", chosen->name)));
  return chosen_kernel{chosen->name, functions};
}

std::vector<backend> kernel_backends() {
  std::vector<backend> all{kernel_backend("reference", 0, {}, reference_kernel),
                           cuda_kernel_backend()};
#if defined(__x86_64__)
  using enum cpu_feature;
  all.push_back(kernel_backend("avx2", 20, {avx2, fma, f16c}, avx2_kernel));
  all.push_back(
      kernel_backend("avx512", 30, {avx512f, avx512bw, avx512_bf16, avx512_vnni}, avx512_kernel));
#endif
  return all;
}

} // namespace towpath::detail::experts
