#include <towpath/core/copy/copy_plan.hpp>

#include <towpath/core/copy/cold_memory.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace towpath {
namespace {

// Below this the destination may still be in a cache when it is next read.
constexpr std::size_t min_streamed_bytes = 2 * mib;

// For cold memory streaming halves the time, which pays even if the bytes are read again at once.
constexpr std::size_t min_streamed_cold_bytes = 256 * kib;

// Waking a helper costs about as much as copying this.
constexpr std::size_t min_bytes_per_thread = copy_piece_bytes;

/// One core of a Skylake, Cascade Lake or Cooper Lake server keeps few streaming stores in flight,
/// and prefetched ordinary stores are faster there.
bool streaming_pays() {
#if defined(__x86_64__)
  static const bool pays = [] {
    unsigned signature = 0;
    unsigned unused = 0;
    __get_cpuid(1, &signature, &unused, &unused, &unused);
    constexpr unsigned family_and_model = 0x0fff0ff0;
    constexpr unsigned skylake_server = 0x00050650;
    return (signature & family_and_model) != skylake_server;
  }();
  return pays;
#else
  return false;
#endif
}

backend copy_backend(std::string name, int priority, std::vector<cpu_feature> features,
                     const copy_kernels& kernels) {
  auto needs = backend_constraints::on_devices({device_kind::cpu});
  needs.cpu_features = std::move(features);
  return {.kind = "copy",
          .name = std::move(name),
          .priority = priority,
          .operations = {{"copy", needs}},
          .implementation = kernels};
}

} // namespace

std::vector<backend> copy_backends() {
  std::vector<backend> all{copy_backend("portable", 0, {}, portable_copy_kernels)};
#if defined(__x86_64__)
  all.push_back(copy_backend("avx2", 10, {cpu_feature::avx2}, avx2_copy_kernels));
  all.push_back(copy_backend("avx512", 20, {cpu_feature::avx512f}, avx512_copy_kernels));
#endif
  return all;
}

result<copy_kernels> select_copy_kernels() {
  // Selecting takes longer than a small copy, so each thread remembers the usual answer.
  thread_local std::uint64_t known_revision = 0;
  thread_local copy_kernels known{};
  const auto& registry = backend_registry::global();
  const auto choice = backend_choice::current();
  const auto revision = registry.revision();
  const bool is_usual = choice.name_for("copy").empty();
  if (is_usual && revision == known_revision)
    return known;
  TOWPATH_TRY(kernels, registry.implementation<copy_kernels>({"copy", "copy"}, choice));
  if (is_usual) {
    known = kernels;
    known_revision = revision;
  }
  return kernels;
}

store_mode stores_for_cold_memory(std::size_t bytes) {
  return bytes >= min_streamed_cold_bytes && streaming_pays() ? store_mode::streaming
                                                              : store_mode::cached;
}

copy_plan plan_copy(const copy_kernels& kernels, std::size_t bytes, const copy_options& options) {
  const bool streaming = options.stores == store_mode::automatic
                             ? bytes >= min_streamed_bytes && streaming_pays()
                             : options.stores == store_mode::streaming;
  const auto by_size = std::clamp<std::size_t>(bytes / min_bytes_per_thread, 1, 1024);
  return {streaming ? kernels.streaming : kernels.cached,
          options.threads != 0 ? options.threads : static_cast<unsigned>(by_size)};
}

} // namespace towpath
