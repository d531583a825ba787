#include <towpath/experts/weights/expert.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/weights/packing.hpp>

#include <sys/mman.h>

namespace towpath::detail::experts {
namespace {

std::array<packed_matrix, 3> matrices_of(const expert_shape& shape) {
  const auto rest = shape.intermediate % band_outputs;
  const bool shares_band = rest <= band_outputs / 2 && shape.formats[0] == shape.formats[1] &&
                           !shape.formats[0].reordered;
  return {shape.gate.gated ? matrix_of(shape.formats[0],
                                       shape.intermediate - (shares_band ? rest : 0), shape.hidden)
                           : packed_matrix{},
          matrix_of(shape.formats[1], shape.intermediate, shape.hidden),
          matrix_of(shape.formats[2], shape.hidden, shape.intermediate)};
}

/// Of its data, scales, order and biases, each of which is whole cache lines.
std::array<std::size_t, 4> sizes_of(const packed_matrix& matrix, bool has_bias) {
  return {data_bytes(matrix), scale_bytes(matrix),
          matrix.reordered ? matrix.groups * group_inputs * sizeof(*matrix.order) : 0,
          has_bias ? matrix.bands * band_outputs * sizeof(*matrix.bias) : 0};
}

} // namespace

std::size_t expert_shape::bytes() const {
  std::size_t total = 0;
  for (const auto& matrix : matrices_of(*this))
    for (const auto size : sizes_of(matrix, has_bias))
      total += size;
  return total;
}

result<std::shared_ptr<expert>> expert::create(const expert_shape& shape) {
  TOWPATH_TRY(memory, mapping::anonymous(round_up(shape.bytes(), page_size)));
  ::madvise(memory.data(), memory.size(), MADV_HUGEPAGE);
  spread_over_our_nodes(memory.data(), memory.size());
  auto matrices = matrices_of(shape);
  auto take = [next = memory.data()](std::size_t bytes) mutable {
    return bytes == 0 ? nullptr : std::exchange(next, next + bytes);
  };
  for (auto& matrix : matrices) {
    const auto [data, scales, order, bias] = sizes_of(matrix, shape.has_bias);
    matrix.data = take(data);
    matrix.scales = take(scales);
    matrix.order = reinterpret_cast<std::uint32_t*>(take(order));
    matrix.bias = reinterpret_cast<float*>(take(bias));
  }
  return std::make_shared<expert>(expert{matrices[0], matrices[1], matrices[2], shape.gate, 0,
                                         std::move(memory), nullptr, shape.bytes()});
}

} // namespace towpath::detail::experts
