#pragma once

#include <support/checks.hpp>

#include <towpath/core/gpu/port.hpp>
#include <towpath/simulator/simulated_gpu.hpp>

namespace towpath::test {

/// Whether `TOWPATH_TEST_GPU` asks for a CUDA driver in place of the double: the machine's own, or
/// with the value "stand-in", that of tests/stand_ins/cuda.
bool wants_real_gpu();

bool wants_stand_in();

/// Why the driver that is wanted cannot be used, if so.
std::optional<std::string> missing_driver();

/// What `cuStandInCount` says, or nothing if the stand-in is not the driver.
std::optional<std::uint64_t> stand_in_count(const char* name);

/// Puts a fresh double in CUDA's place, unless the real GPU is wanted.
struct with_gpu {
  with_gpu();

  /// Null on a real GPU, and on the stand-in.
  std::shared_ptr<simulator::simulated_gpus> gpus;
  std::shared_ptr<gpu::port> way;
};

boost::test_tools::assertion_result has_double(boost::unit_test::test_unit_id test);

/// Marks a test that steers the double or counts its calls. The filter `!@double` leaves it out.
#define TOWPATH_ON_THE_DOUBLE                                                                      \
  *boost::unit_test::label("double") * boost::unit_test::precondition(has_double)

/// A copy on the GPU of some of the CPU's memory.
class gpu_mirror {
public:
  gpu_mirror(gpu::port& way, std::span<std::byte> original);

  template <class T>
  gpu_mirror(gpu::port& way, std::vector<T>& original)
      : gpu_mirror(way, std::as_writable_bytes(std::span{original})) {}

  /// The copy of a tensor in the original.
  tensor_view of(tensor_view tensor) const;

  /// Brings the original up to date.
  void fetch() const;

  /// Queues a write of the original to the copy, as a caller's kernel would.
  void update_on(gpu::stream& queue) const;

private:
  gpu::port& way_;
  std::span<std::byte> original_;
  gpu::memory pinned_;
  gpu::memory copy_;
};

} // namespace towpath::test
