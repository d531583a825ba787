#pragma once

#include <towpath/core/strided_copy.hpp>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

namespace towpath::test {

using bytes = std::vector<std::byte>;

struct seeded {
  std::int64_t below(std::int64_t bound) { return static_cast<std::int64_t>(random() % bound); }

  bytes noise(std::size_t size) {
    bytes made(size + 8);
    for (std::size_t at = 0; at < size; at += 8) {
      const auto word = random();
      std::memcpy(&made[at], &word, sizeof word);
    }
    return made;
  }

  copy_options any_options() {
    return {static_cast<unsigned>(below(4)),
            below(2) == 0 ? store_mode::cached : store_mode::streaming};
  }

  /// A view with its axes in a random order in memory, some padded and some reversed.
  tensor_view scatter(dtype type, const std::vector<std::int64_t>& shape, bytes& storage) {
    std::vector<std::size_t> order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (below(2) == 0)
      std::shuffle(order.begin() + (order.empty() ? 0 : below(2)), order.end(), random);
    tensor_view view{nullptr, type, shape, std::vector<std::int64_t>(shape.size())};
    std::int64_t span = below(8) == 0 ? 2 : 1;
    std::int64_t origin = 0;
    for (const auto axis : order) {
      const bool reversed = below(8) == 0 && shape[axis] > 0;
      view.strides[axis] = reversed ? -span : span;
      origin += reversed ? span * (shape[axis] - 1) : 0;
      span *= std::max<std::int64_t>(shape[axis], 1) + (below(4) == 0 ? 1 + below(3) : 0);
    }
    storage = noise(span * size_of(type) + 128);
    const auto to_line = -reinterpret_cast<std::uintptr_t>(storage.data()) % 64;
    view.data = storage.data() + (below(2) == 0 ? to_line : below(64)) + origin * size_of(type);
    return view;
  }

  std::mt19937_64 random{7};
};

/// Calls `visit` with the byte offset of every element, in row-major order.
template <class Visit>
void each_element(const tensor_view& view, Visit visit) {
  const auto count = view.elements();
  const auto element_size = static_cast<std::int64_t>(size_of(view.type));
  for (std::int64_t flat = 0; flat < count; ++flat) {
    std::int64_t offset = 0;
    auto rest = flat;
    for (auto axis = view.shape.size(); axis-- > 0; rest /= view.shape[axis])
      offset += rest % view.shape[axis] * view.strides[axis];
    visit(static_cast<std::byte*>(view.data) + offset * element_size);
  }
}

inline bytes flatten(const tensor_view& view) {
  bytes flat(view.bytes());
  each_element(view,
               [size = size_of(view.type), next = flat.data()](const std::byte* element) mutable {
                 next = std::copy_n(element, size, next);
               });
  return flat;
}

/// `storage` as it would be after a naive copy of `flat` into `view`.
inline bytes after_naive_copy(bytes storage, const std::byte* base, const tensor_view& view,
                              const bytes& flat) {
  each_element(
      view, [&, size = size_of(view.type), next = flat.data()](const std::byte* element) mutable {
        std::copy_n(next, size, storage.data() + (element - base));
        next += size;
      });
  return storage;
}

} // namespace towpath::test
