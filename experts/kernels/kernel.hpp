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
///
/// From `mxfp4` on, a weight is an unsigned code times a scale, less an offset. Codes lie as
/// [input / 4][output][4]. Those of under 8 bits have only their low nibbles there, with inputs 16
/// to 31 in the high halves of the bytes, and their other bits in the same places of the next
/// lines. Then come the group's own scales, as [1 or 2][output] bytes.
enum class weight_format : std::uint8_t {
  /// [input][output]
  f32,
  f16,
  /// [input / 2][output][2]
  bf16,
  /// [input][output], with the scales apart
  fp8,
  /// FP4, and a power of two
  mxfp4,
  /// Towpath's own two, which have a bfloat16 scale for each output instead of the bytes
  int8,
  int4,
  /// Integers with the scales and zero points apart: GPTQ, AWQ, compressed-tensors, Q8_0 and Q4_0
  q8,
  q4,
  /// A factor for the scale and one for the offset, which are apart
  q4_k,
  q5_k,
  /// For each 16 inputs, a signed factor for the scale that is apart
  q6_k,
  /// FP4, and for each 16 inputs an FP8 factor for the scale that is apart
  nvfp4,
  /// As `mxfp4`, whose results are settled, but it may take rounded activations
  gguf_mxfp4,
};

struct format_facts {
  const char* name;
  /// Of a value, or of a code.
  std::size_t bits;
  /// The bytes of scales that each output has within a group.
  std::size_t inner_scales;
  /// Whether it has scales in `packed_matrix::scales`.
  bool has_outer_scales;
  std::size_t panel_bytes = (group_inputs * bits / 8 + inner_scales) * panel_outputs;
};

inline constexpr format_facts facts_of[] = {
    {"f32", 32, 0, false}, {"f16", 16, 0, false},      {"bf16", 16, 0, false},
    {"fp8", 8, 0, true},   {"mxfp4", 4, 1, false},     {"int8", 8, 2, false},
    {"int4", 4, 2, false}, {"q8", 8, 0, true},         {"q4", 4, 0, true},
    {"q4_k", 4, 2, true},  {"q5_k", 5, 2, true},       {"q6_k", 6, 2, true},
    {"nvfp4", 4, 2, true}, {"gguf_mxfp4", 4, 1, false}};

/// How a matrix is kept in memory.
struct matrix_format {
  weight_format format = weight_format::f32;
  /// How many groups share one of the scales that are apart, and which kind of float those are.
  std::size_t groups_per_scale = 1;
  weight_format scale_format = weight_format::f32;
  /// Without them, the zero of `q8` is 128, and that of `q4` is 8.
  bool has_zero_points = false;
  /// Whether it takes its inputs in an order of its own, so that those of one scale lie together.
  bool reordered = false;

  bool operator==(const matrix_format&) const = default;
};

struct packed_matrix : matrix_format {
  std::size_t bands = 0;
  std::size_t groups = 0;
  std::byte* data = nullptr;
  /// [band][group / groups_per_scale] records. Each has a scale for every output, and then a byte
  /// for every zero point, or a float16 for every offset of `q4_k` and `q5_k`.
  std::byte* scales = nullptr;
  std::size_t scale_record_bytes = 0;
  /// If it is `reordered`: the input that belongs in each place.
  std::uint32_t* order = nullptr;
  /// Null, or one for each output.
  float* bias = nullptr;
};

/// How a row of activations is kept for a kernel.
enum class operand_format : std::uint8_t { f32, bf16, int8 };

struct int8_group {
  std::int8_t values[group_inputs];
  float scale;
  /// The scale times the sum of the values.
  float total;
  /// For each half and then for the whole: the sums of the first two values of every four, and of
  /// the other two.
  std::int16_t sums[3][2];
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
