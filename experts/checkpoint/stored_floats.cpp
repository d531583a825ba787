// Matrices of floats, from 32 bits down to 4.

#include <towpath/experts/checkpoint/stored_formats.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/limits.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

std::string fp8_scales_name(const tensor_finder& finder) {
  const auto& name = finder.layout().name;
  std::vector<std::string> names{finder.beside("scale"), name + "_scale_inv"};
  // A toolkit that we do not know may mean something else by these.
  if (finder.quantisation().method != quantisation_method::other)
    names.insert(names.end(), {name + "_scale", name + "_weight_scale"});
  const auto found = std::ranges::find_if(
      names, [&](const auto& each) { return finder.tensors().contains(each); });
  return found != names.end() ? *found : names[1];
}

/// Reads the codes and the inner scales of both kinds of FP4.
result<matrix_source> find_fp4(tensor_finder& finder, weight_format format,
                               const std::string& values_name, const std::string& scales_name,
                               const tensor_finder::dtypes& scale_types) {
  const auto& layout = finder.layout();
  const auto rows = layout.stored_rows;
  const auto inputs = layout.inputs;
  const auto groups = divide_up(inputs, group_inputs);
  TOWPATH_TRY(values,
              finder.find(values_name,
                          values_name.ends_with("_blocks") ? axes(rows, groups, group_inputs / 2)
                                                           : axes(rows, divide_up(inputs, 2)),
                          {"U8"}));
  if (inputs % group_inputs != 0)
    return values.tensor.blame("FP4 needs rows that are a multiple of 32");
  TOWPATH_TRY(scales, finder.find(scales_name, axes(rows, groups * facts(format).inner_scales),
                                  scale_types));
  const auto read = [inputs, values = std::move(values),
                     scales = std::move(scales)](const row_range& range, row_slab& slab) -> status {
    byte_buffer bytes;
    TOWPATH_CHECK(values.read(range, bytes));
    spread_codes(bytes, 4, range.count, inputs, slab.values);
    return scales.read(range, slab.inner);
  };
  return matrix_source{layout, {format}, read};
}

} // namespace

result<matrix_source> find_floats(tensor_finder& finder) {
  const auto& layout = finder.layout();
  const auto shape = layout.transposed ? axes(layout.inputs, layout.stored_rows)
                                       : axes(layout.stored_rows, layout.inputs);
  TOWPATH_TRY(values, finder.find(layout.name, shape, {"F32", "F16", "BF16", "F8_E4M3"},
                                  layout.transposed));
  if (values.element_bytes > 1) {
    const auto format = values.float_format();
    return matrix_source{
        layout, {format}, [values = std::move(values)](const row_range& range, row_slab& slab) {
          return values.read(range, slab.values);
        }};
  }
  TOWPATH_TRY(grid, finder.find_scales(fp8_scales_name(finder), finder.quantisation().fp8_blocks,
                                       {"F32", "F16", "BF16", "F8_E8M0", "U8"}, layout.transposed));
  const matrix_format format{weight_format::fp8, grid.groups_per_scale, grid.scales.float_format()};
  return matrix_source{layout, format,
                       [values = std::move(values),
                        grid = std::move(grid)](const row_range& range, row_slab& slab) -> status {
                         TOWPATH_CHECK(values.read(range, slab.values));
                         return grid.read(range, slab.scales);
                       }};
}

result<matrix_source> find_mxfp4(tensor_finder& finder, const std::string& values,
                                 const std::string& scales) {
  return find_fp4(finder, weight_format::mxfp4, values, scales, {"U8", "F8_E8M0"});
}

result<matrix_source> find_nvfp4(tensor_finder& finder, const std::string& values) {
  const auto& name = finder.layout().name;
  TOWPATH_TRY(matrix, find_fp4(finder, weight_format::nvfp4, values, name + "_scale", {"F8_E4M3"}));
  // compressed-tensors divides by its float, and ModelOpt multiplies.
  const bool divides = values != name;
  TOWPATH_TRY(whole,
              finder.find_scales(name + (divides ? "_global_scale" : "_scale_2"), {}, {"F32"}));
  matrix.format.groups_per_scale = whole.groups_per_scale;
  matrix.read_rows = [divides, read_codes = std::move(matrix.read_rows),
                      whole = std::move(whole)](const row_range& range, row_slab& slab) -> status {
    TOWPATH_CHECK(whole.read(range, slab.scales));
    for (auto& scale : slab.scales)
      scale = divides ? 1 / scale : scale;
    return read_codes(range, slab);
  };
  return std::move(matrix);
}

} // namespace towpath::detail::experts
