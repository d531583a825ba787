#include <towpath/experts/checkpoint/matrix_source.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

// A transposed tensor takes a read for each input of a slab, so slabs are not small.
constexpr std::size_t slab_values = 2 * mib;

template <class Part>
const auto* share_of(const Part& part, std::size_t row, std::size_t rows) {
  return part.empty() ? nullptr : &part[part.size() / rows * row];
}

} // namespace

status matrix_source::read(std::size_t expert, std::size_t rows, std::size_t columns,
                           const row_visitor& visit) const {
  const auto step = layout.step;
  const auto slab_rows = std::max<std::size_t>(slab_values / layout.inputs / step, 1);
  row_slab slab;
  std::vector<float> biases;
  for (std::size_t begin = 0; begin < rows; begin += slab_rows) {
    const auto count = (std::min(slab_rows, rows - begin) - 1) * step + 1;
    const row_range range{layout.stacked == stacking::none ? 0 : expert,
                          layout.first + begin * step, count,
                          order.empty() ? columns : layout.inputs};
    TOWPATH_CHECK(read_rows(range, slab));
    biases.resize(count);
    if (read_biases)
      TOWPATH_CHECK(read_biases(range, biases));
    for (std::size_t row = 0; row < count; row += step)
      visit(begin + row / step,
            {format.format, layout.inputs, share_of(slab.values, row, count),
             share_of(slab.scales, row, count), share_of(slab.offsets, row, count),
             format.groups_per_scale, share_of(slab.inner, row, count),
             order.empty() ? nullptr : order.data()},
            biases[row]);
  }
  for (const auto& tensor : tensors)
    if (tensor.file->has_changed && tensor.file->has_changed())
      return tensor.blame("the file has been written to since it was opened, and its experts may "
                          "now be another model's; restart the host");
  return {};
}

} // namespace towpath::detail::experts
