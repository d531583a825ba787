#include <towpath/experts/weights/expert.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/weights/packing.hpp>

#include <sys/mman.h>

namespace towpath::detail::experts {
namespace {

std::array<packed_matrix, 2> matrices_of(const expert_shape& shape) {
  const auto middle = divide_up(shape.intermediate, group_inputs);
  const auto down = shape.down.value_or(matrix_format{shape.format, shape.groups_per_scale});
  return {{{shape.format, shape.gate.gated ? middle : divide_up(middle, 2),
            divide_up(shape.hidden, group_inputs), nullptr, nullptr, shape.groups_per_scale},
           {down.format, divide_up(shape.hidden, band_outputs), middle, nullptr, nullptr,
            down.groups_per_scale}}};
}

std::size_t bytes_of(const packed_matrix& matrix, bool has_bias) {
  return data_bytes(matrix) +
         (scale_count(matrix) + (has_bias ? matrix.bands * band_outputs : 0)) * sizeof(float);
}

} // namespace

std::size_t expert_shape::bytes() const {
  const auto [gate_up, down] = matrices_of(*this);
  return bytes_of(gate_up, has_bias) + bytes_of(down, has_bias);
}

result<std::shared_ptr<expert>> expert::create(const expert_shape& shape) {
  TOWPATH_TRY(memory, mapping::anonymous(round_up(shape.bytes(), page_size)));
  ::madvise(memory.data(), memory.size(), MADV_HUGEPAGE);
  spread_over_our_nodes(memory.data(), memory.size());
  auto matrices = matrices_of(shape);
  auto* next = memory.data();
  for (auto& matrix : matrices) {
    matrix.data = std::exchange(next, next + bytes_of(matrix, shape.has_bias));
    matrix.scales = reinterpret_cast<float*>(matrix.data + data_bytes(matrix));
    matrix.bias = shape.has_bias ? matrix.scales + scale_count(matrix) : nullptr;
  }
  return std::make_shared<expert>(
      expert{matrices[0], matrices[1], shape.gate, 0, std::move(memory), nullptr, shape.bytes()});
}

} // namespace towpath::detail::experts
