#pragma once

#include <towpath/experts/kernels/activation.hpp>

#include <cstddef>
#include <cstdint>

// Plain data only, since files that are compiled for wider instruction sets include this.
namespace towpath::detail::experts {

/// A packed matrix is [panel][band][group]. A band has 64 outputs in four panels of 16, and a group
/// 32 inputs. So a kernel reads four long streams, which memory serves faster than one. Each output
/// has a vector lane of its own, and is summed in the order of its inputs, whatever else is
/// computed beside it.
inline constexpr std::size_t band_outputs = 64;
inline constexpr std::size_t panel_outputs = 16;
inline constexpr std::size_t band_panels = band_outputs / panel_outputs;
inline constexpr std::size_t group_inputs = 32;

/// What one group of one panel holds.
enum class weight_format : std::uint8_t {
  /// [input][output]
  f32,
  f16,
  /// [input / 2][output][2]
  bf16,
  /// [input][output], with the scales apart
  fp8,
  /// [input / 8][output][8 nibbles], and a power of two for each output
  mxfp4,
  /// [input / 4][output][4] plus 128, and a bfloat16 scale for each output
  int8,
  /// The same plus 8, with inputs 16 to 31 in the high nibbles
  int4,
};

inline constexpr std::size_t panel_bytes_of[] = {2048, 1024, 1024, 512, 272, 544, 288};

struct packed_matrix {
  weight_format format = weight_format::f32;
  std::size_t bands = 0;
  std::size_t groups = 0;
  std::byte* data = nullptr;
  /// For fp8: [band][group / groups_per_scale][output].
  float* scales = nullptr;
  std::size_t groups_per_scale = 1;
  /// Null, or one for each output.
  float* bias = nullptr;
};

/// How a row of activations is kept for a kernel.
enum class operand_format : std::uint8_t { f32, bf16, int8 };

struct int8_group {
  float scale;
  std::int32_t sum;
  std::int8_t values[group_inputs];
};

inline constexpr std::size_t operand_group_bytes_of[] = {128, 64, sizeof(int8_group)};

/// One band of a matrix, for some rows.
struct band_job {
  const packed_matrix* matrix;
  std::size_t band;
  operand_format operand;
  const std::byte* const* rows;
  std::size_t count;
  /// [row][output]
  float* out;
};

/// What a backend of the kind "experts" holds.
struct expert_kernel {
  /// Changes whenever a result could.
  unsigned version;
  /// Whether it multiplies bfloat16 weights by bfloat16 activations as they are.
  bool has_bf16_products;
  void (*multiply)(const band_job& job);
  /// Gives one group from 32 gates and then 32 ups, or from 32 ups if there is no gate.
  void (*activate)(const float* values, const activation& how, float* group);
  void (*encode)(const float* values, std::size_t groups, operand_format format, std::byte* out);
  /// For the benchmark's limits: the operations that it did in `rounds` at its best rate for
  /// bfloat16 weights, and a sum of the bytes.
  double (*peak_operations)(std::size_t rounds);
  std::uint32_t (*read_memory)(const std::byte* bytes, std::size_t size);
  /// If set, `gpu_engine` does the work, and there are no functions.
  bool on_gpu = false;
};

extern const expert_kernel reference_kernel;
extern const expert_kernel avx2_kernel;
extern const expert_kernel avx512_kernel;

} // namespace towpath::detail::experts
