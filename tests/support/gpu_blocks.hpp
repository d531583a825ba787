#pragma once

#include <support/gpus.hpp>

#include <towpath/core/copy/packed_copy.hpp>

#include <algorithm>
#include <numeric>
#include <random>

namespace towpath::test {

/// One rank's pages of a model whose heads have 16 tokens of 256 bytes, on the CPU and on the GPU.
struct gpu_blocks {
  static constexpr std::uint32_t tile_bytes = 4096;

  struct shape {
    std::uint32_t blocks;
    std::uint32_t layers;
    std::uint32_t heads = 8;
    std::uint32_t ranks = 1;
  };

  gpu_blocks(gpu::port& way, shape given)
      : words(std::size_t{given.blocks} * given.layers * 2 * given.heads / given.ranks *
              tile_bytes / 8),
        mirror(way, refilled(1)), pages(given.blocks) {
    const auto heads = given.heads / given.ranks;
    const std::int64_t page_bytes = heads * tile_bytes;
    const std::uint64_t half_bytes = given.heads * tile_bytes;
    auto* start = reinterpret_cast<std::byte*>(words.data());
    on_cpu = {.record_bytes = half_bytes * 2 * given.layers, .checksums = heads};
    for (std::uint32_t half = 0; half < 2 * given.layers; ++half)
      on_cpu.groups.push_back({start + page_bytes * half * given.blocks, page_bytes, heads, 256, 16,
                               heads * 256, 128, 2, 2, (half + 1) * half_bytes - page_bytes, 0});
    on_gpu = on_cpu;
    for (auto& group : on_gpu.groups)
      group.data = static_cast<std::byte*>(mirror.of({group.data}).data);
    for (std::uint32_t layer = 1; layer <= given.layers; ++layer)
      layer_ends.push_back(2 * layer);
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, std::mt19937_64{1});
  }

  /// Gives the CPU's pages other bytes.
  std::vector<std::uint64_t>& refilled(std::uint64_t seed) {
    std::ranges::generate(words,
                          [next = seed << 40U]() mutable { return ++next * 0x9E3779B97F4A7C15; });
    return words;
  }

  /// Gives both sides the same other bytes.
  void overwrite(gpu::port& way, std::uint64_t seed) {
    refilled(seed);
    const auto queue = must(way.hardware().make_stream());
    mirror.update_on(*queue);
    must(queue->drain());
  }

  /// Whether the GPU's pages have the bytes that they began with.
  bool has_first_bytes() {
    const auto first = refilled(1);
    mirror.fetch();
    return words == first;
  }

  std::size_t bytes() const { return words.size() * sizeof(std::uint64_t); }

  std::vector<std::uint64_t> words;
  gpu_mirror mirror;
  std::vector<std::int64_t> pages;
  packed_layout on_cpu;
  packed_layout on_gpu;
  std::vector<std::uint32_t> layer_ends;
};

} // namespace towpath::test
