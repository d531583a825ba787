#include <support/gpus.hpp>

#include <stand_ins/cuda/controls.hpp>

#include <towpath/core/os/shared_library.hpp>

#include <boost/test/tree/test_unit.hpp>

#include <algorithm>
#include <iostream>

namespace towpath::test {
namespace {

// The copy keeps the original's alignment.
constexpr std::size_t alignment = 256;

gpu::address start_in(const gpu::memory& memory, std::span<std::byte> original) {
  return memory.start + gpu::address_of(original.data()) % alignment;
}

} // namespace

bool wants_real_gpu() {
  return std::getenv("TOWPATH_TEST_GPU") != nullptr; // NOLINT(concurrency-mt-unsafe)
}

bool wants_stand_in() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  return wants_real_gpu() && std::string_view{std::getenv("TOWPATH_TEST_GPU")} == "stand-in";
}

std::optional<std::string> missing_driver() {
  if (wants_stand_in() && !stand_in_count("cuInit"))
    return "the stand-in's folder is not first in LD_LIBRARY_PATH";
  return wants_real_gpu() ? gpu::probe_for(gpu::library::driver)() : std::nullopt;
}

std::optional<std::uint64_t> stand_in_count(const char* name) {
  decltype(&cuStandInCount) count = nullptr;
  if (wants_stand_in())
    count = shared_library{"libcuda.so.1"}.find("cuStandInCount");
  return count != nullptr ? std::optional{count(name)} : std::nullopt;
}

with_gpu::with_gpu() {
  if (!wants_real_gpu())
    gpu::replace_platform(gpus = std::make_shared<simulator::simulated_gpus>(1));
  way = must(gpu::open({device_kind::cuda}));
}

boost::test_tools::assertion_result has_double(boost::unit_test::test_unit_id test) {
  if (wants_real_gpu())
    std::cout << "SKIPPED "
              << boost::unit_test::framework::get<boost::unit_test::test_case>(test).full_name()
              << ": it steers the GPU's double\n";
  return !wants_real_gpu();
}

gpu_mirror::gpu_mirror(gpu::port& way, std::span<std::byte> original)
    : way_(way), original_(original),
      pinned_(must(way.hardware().allocate_pinned(original.size() + 1))),
      copy_(must(way.hardware().allocate(original.size() + alignment))) {
  const auto queue = must(way.hardware().make_stream());
  update_on(*queue);
  must(queue->drain());
}

tensor_view gpu_mirror::of(tensor_view tensor) const {
  tensor.data = gpu::pointer_to(start_in(copy_, original_) + gpu::address_of(tensor.data) -
                                gpu::address_of(original_.data()));
  tensor.device = way_.id();
  return tensor;
}

void gpu_mirror::fetch() const {
  const auto queue = must(way_.hardware().make_stream());
  must(queue->copy(pinned_.start, start_in(copy_, original_), original_.size()));
  must(queue->drain());
  std::copy_n(gpu::pointer_to(pinned_.start), original_.size(), original_.begin());
}

void gpu_mirror::update_on(gpu::stream& queue) const {
  std::ranges::copy(original_, gpu::pointer_to(pinned_.start));
  must(queue.copy(start_in(copy_, original_), pinned_.start, original_.size()));
}

} // namespace towpath::test
