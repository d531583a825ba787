#pragma once

#include <towpath/core/tensor_view.hpp>

#include <array>
#include <memory>
#include <optional>

namespace towpath {

struct kv_layer {
  tensor_view keys;
  /// Left empty for a layer that has none.
  tensor_view values;
};

/// The axes of an engine's one tensor a layer: P pages of N tokens, and H heads of size D. There is
/// no default, because equal sizes can make a guess from the shape wrong.
enum class paged_layout {
  /// [2, P, N, H, D]
  kv_page_token_head,
  /// [P, 2, N, H, D]
  page_kv_token_head,
  /// [2, P, H, N, D]
  kv_page_head_token,
  /// [P, H, N, 2D], keys first
  page_head_token_kv,
  /// [P, N, D], for MLA
  page_token_latent,
  /// [P, layers, 2, N, H, D], one tensor for all layers; for MLA the 2 is a 1
  fully_contiguous,
};

inline constexpr std::array all_paged_layouts{
    paged_layout::kv_page_token_head, paged_layout::page_kv_token_head,
    paged_layout::kv_page_head_token, paged_layout::page_head_token_kv,
    paged_layout::page_token_latent,  paged_layout::fully_contiguous};

/// The enumerator's name.
std::string_view to_string(paged_layout layout);

/// Where a request's keys and values lie in the caller's memory, with any strides. It owns nothing,
/// and is cheap to copy.
class kv_tensors {
public:
  kv_tensors() = default;

  /// Each tensor is [heads, tokens, size], and holds the request's tokens in order.
  static result<kv_tensors> dense(std::vector<kv_layer> layers);

  /// Each tensor is [pages, heads, block tokens, size]. Block `i` is page `i`, unless `at_pages`
  /// says otherwise.
  static result<kv_tensors> paged(std::vector<kv_layer> layers);

  /// The same, from one tensor a layer, or from one in all.
  static result<kv_tensors> paged(std::span<const tensor_view> layers, paged_layout layout);

  /// These tensors, with block `i` of the request in page `pages[i]`.
  kv_tensors at_pages(std::vector<std::int64_t> pages) const;

  std::span<const kv_layer> layers() const;
  const std::optional<std::vector<std::int64_t>>& pages() const { return pages_; }

private:
  static result<kv_tensors> of_rank(std::vector<kv_layer> layers, std::size_t rank,
                                    const char* axes);

  std::shared_ptr<const std::vector<kv_layer>> layers_;
  std::optional<std::vector<std::int64_t>> pages_;
};

} // namespace towpath
