#include <towpath/kv/kv_tensors.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/kv/limits.hpp>

#include <array>

namespace towpath {
namespace {

status expect_axes(const tensor_view& tensor, bool matches, std::string_view axes) {
  TOWPATH_CHECK(tensor.validate());
  if (!matches)
    return fail(errc::invalid_argument, "the shape is {}, but the layout is {}",
                format_shape(tensor.shape), axes);
  return {};
}

result<kv_layer> split_along(const tensor_view& tensor, std::size_t kv_axis, bool tokens_first,
                             std::string_view axes) {
  TOWPATH_CHECK(expect_axes(tensor, tensor.shape.size() == 5 && tensor.shape[kv_axis] == 2, axes));
  const auto ordered = tokens_first ? *tensor.transpose(2, 3) : tensor;
  return kv_layer{*ordered.select(kv_axis, 0), *ordered.select(kv_axis, 1)};
}

result<kv_layer> split(const tensor_view& tensor, paged_layout layout) {
  const auto& shape = tensor.shape;
  switch (layout) {
  case paged_layout::kv_page_token_head:
    return split_along(tensor, 0, true, "[2, pages, tokens, heads, size]");
  case paged_layout::page_kv_token_head:
    return split_along(tensor, 1, true, "[pages, 2, tokens, heads, size]");
  case paged_layout::kv_page_head_token:
    return split_along(tensor, 0, false, "[2, pages, heads, tokens, size]");
  case paged_layout::page_head_token_kv:
    TOWPATH_CHECK(expect_axes(tensor, shape.size() == 4 && shape[3] % 2 == 0,
                              "[pages, heads, tokens, 2 * size]"));
    return kv_layer{*tensor.slice(3, 0, shape[3] / 2), *tensor.slice(3, shape[3] / 2, shape[3])};
  case paged_layout::fully_contiguous:
    break;
  case paged_layout::page_token_latent:
    TOWPATH_CHECK(expect_axes(tensor, shape.size() == 3, "[pages, tokens, size]"));
    kv_layer layer{tensor};
    layer.keys.shape.insert(layer.keys.shape.begin() + 1, 1);
    layer.keys.strides.insert(layer.keys.strides.begin() + 1, 0);
    return layer;
  }
  return fail(errc::invalid_argument, "unknown paged layout");
}

result<std::vector<kv_layer>> split_all_layers(std::span<const tensor_view> tensors) {
  if (tensors.size() != 1)
    return fail(errc::invalid_argument, "the layout fully_contiguous is one tensor, not {}",
                tensors.size());
  const auto& shape = tensors[0].shape;
  TOWPATH_CHECK(expect_axes(tensors[0],
                            shape.size() == 6 && std::cmp_less_equal(shape[1], kv::max_layers) &&
                                (shape[2] == 1 || shape[2] == 2),
                            "[pages, layers, 2, tokens, heads, size]"));
  std::vector<kv_layer> layers;
  for (std::int64_t index = 0; index < shape[1]; ++index) {
    const auto both = *tensors[0].select(1, index)->transpose(2, 3);
    layers.push_back({*both.select(1, 0), shape[2] == 2 ? *both.select(1, 1) : tensor_view{}});
  }
  return layers;
}

} // namespace

std::string_view to_string(paged_layout layout) {
  constexpr std::array<std::string_view, all_paged_layouts.size()> names{
      "kv_page_token_head", "page_kv_token_head", "kv_page_head_token",
      "page_head_token_kv", "page_token_latent",  "fully_contiguous"};
  return names.at(static_cast<std::size_t>(layout));
}

result<kv_tensors> kv_tensors::of_rank(std::vector<kv_layer> layers, std::size_t rank,
                                       const char* axes) {
  for (std::size_t index = 0; index < layers.size(); ++index) {
    const auto& [keys, values] = layers[index];
    if (auto valid = expect_axes(keys, keys.shape.size() == rank, axes); !valid)
      return about(fmt::format("keys of layer {}", index), valid.error());
    if (values.shape.empty())
      continue;
    if (auto valid = expect_axes(values, values.shape.size() == rank, axes); !valid)
      return about(fmt::format("values of layer {}", index), valid.error());
  }
  kv_tensors made;
  made.layers_ = std::make_shared<std::vector<kv_layer>>(std::move(layers));
  return made;
}

result<kv_tensors> kv_tensors::dense(std::vector<kv_layer> layers) {
  return of_rank(std::move(layers), 3, "[heads, tokens, size]");
}

result<kv_tensors> kv_tensors::paged(std::vector<kv_layer> layers) {
  return of_rank(std::move(layers), 4, "[pages, heads, tokens, size]");
}

result<kv_tensors> kv_tensors::paged(std::span<const tensor_view> layers, paged_layout layout) {
  if (layout == paged_layout::fully_contiguous) {
    TOWPATH_TRY(all, split_all_layers(layers));
    return paged(std::move(all));
  }
  std::vector<kv_layer> halves;
  for (const auto& tensor : layers) {
    auto layer = split(tensor, layout);
    if (!layer)
      return about(fmt::format("layer {}", halves.size()), layer.error());
    halves.push_back(std::move(*layer));
  }
  return paged(std::move(halves));
}

kv_tensors kv_tensors::at_pages(std::vector<std::int64_t> pages) const {
  kv_tensors placed;
  placed.layers_ = layers_;
  placed.pages_ = std::move(pages);
  return placed;
}

std::span<const kv_layer> kv_tensors::layers() const {
  return layers_ ? std::span{*layers_} : std::span<const kv_layer>{};
}

} // namespace towpath
