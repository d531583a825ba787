#include <towpath/kv/client/page_overlap.hpp>

#include <towpath/core/copy/overlap.hpp>
#include <towpath/core/fail.hpp>

#include <algorithm>
#include <set>

namespace towpath::kv {
namespace {

using view_list = std::vector<const tensor_view*>;

/// Keys and values in turn.
view_list halves_of(const kv_tensors& tensors) {
  view_list halves;
  halves.reserve(2 * tensors.layers().size());
  for (const auto& layer : tensors.layers())
    halves.insert(halves.end(), {&layer.keys, &layer.values});
  return halves;
}

std::string name_of(std::size_t half) {
  return fmt::format("{} of layer {}", half % 2 == 0 ? "keys" : "values", half / 2);
}

/// Appends each of `pages` of each half, half after half.
void add_pages(std::vector<tensor_view>& into, const view_list& halves,
               std::span<const std::int64_t> pages) {
  for (const auto* half : halves)
    for (const auto page : pages) {
      auto part = half->select(0, page);
      into.push_back(part ? std::move(*part) : tensor_view{});
    }
}

view_list pointers_to(const std::vector<tensor_view>& views) {
  view_list pointers(views.size());
  std::ranges::transform(views, pointers.begin(), [](const auto& each) { return &each; });
  return pointers;
}

} // namespace

status check_layers_apart(const kv_tensors& tensors, std::span<const std::int64_t> pages) {
  const auto halves = halves_of(tensors);
  const bool paged = !halves.empty() && halves[0]->shape.size() == 4;
  const auto shared = [&](std::size_t one, std::size_t other) {
    return paged && is_same_view(*halves[one], *halves[other]);
  };
  auto found = find_overlap(halves, shared);
  if (const auto count = pages.size(); found && paged && count != 0) {
    std::vector<tensor_view> parts;
    add_pages(parts, halves, pages);
    found = find_overlap(pointers_to(parts), [&](std::size_t one, std::size_t other) {
      return shared(one / count, other / count);
    });
    if (found)
      found = {found->first / count, found->second / count};
  }
  if (found)
    return fail(errc::invalid_argument, "the {} overlap the {}; give each memory of its own",
                name_of(found->first), name_of(found->second));
  return {};
}

status check_pages_apart(const kv_tensors& from, std::span<const std::int64_t> from_pages,
                         const kv_tensors& to, std::span<const std::int64_t> to_pages) {
  const auto read = halves_of(from);
  const auto written = halves_of(to);
  if (std::ranges::equal(read, written, [](const auto* one, const auto* other) {
        return is_same_view(*one, *other);
      })) {
    const std::set sources(from_pages.begin(), from_pages.end());
    for (const auto page : to_pages)
      if (sources.contains(page))
        return fail(errc::invalid_argument, "block {} is both a source and a destination", page);
    return {};
  }
  const auto across = [](const view_list& views, std::size_t first_written) {
    return find_overlap(views, [first_written](std::size_t one, std::size_t other) {
      return one >= first_written || other < first_written;
    });
  };
  auto both = read;
  both.insert(both.end(), written.begin(), written.end());
  if (!across(both, read.size()))
    return {};
  std::vector<tensor_view> parts;
  add_pages(parts, read, from_pages);
  const auto first_written = parts.size();
  add_pages(parts, written, to_pages);
  if (const auto found = across(pointers_to(parts), first_written))
    return fail(errc::invalid_argument,
                "block {} of the source overlaps block {} of the destination",
                from_pages[found->first % from_pages.size()],
                to_pages[(found->second - first_written) % to_pages.size()]);
  return {};
}

} // namespace towpath::kv
