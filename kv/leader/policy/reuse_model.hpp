#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <vector>

namespace towpath::kv {

/// Learns, for each class of block, how likely a reuse is at each age, and from that what keeping a
/// block is worth. An age is a count of block uses.
class reuse_model {
public:
  explicit reuse_model(std::size_t classes) : classes_(classes) {}

  /// A block's wait has ended, with a reuse or because it is no longer watched.
  void close(std::size_t kind, std::uint32_t age, bool reused);

  /// A block that is still waiting. Each is counted anew before every `refit`.
  void count_open(std::size_t kind, std::uint32_t age) { classes_[kind].open.add(age); }

  /// What was learned before keeps the weight `memory`, from 0 to 1.
  void refit(double memory);

  /// The most hits for each unit of time in the cache that keeping such a block can bring: its
  /// Gittins index.
  float worth(std::size_t kind, std::uint32_t age) const {
    return classes_[kind].worth[bucket_of(age)];
  }

private:
  /// Four to each doubling of the age.
  static constexpr std::size_t buckets = 124;
  using series = std::array<double, buckets>;

  static std::size_t bucket_of(std::uint32_t age) {
    const auto shift = std::max<std::uint32_t>(std::bit_width(age), 3) - 3;
    return 4 * shift + (age >> shift);
  }

  static double start_of(std::size_t bucket);

  struct age_histogram {
    series count{};
    series age_sum{};

    void add(std::uint32_t age);

    /// The time that these blocks spent in each bucket.
    series exposure() const;
  };

  struct block_class {
    age_histogram closed;
    age_histogram open;
    /// What the open blocks had contributed by the last fit.
    series counted{};
    series new_reuses{};
    series reuses{};
    series exposure{};
    std::array<float, buckets> worth{};
  };

  static void rate(block_class& kind, const series& hazard);

  std::vector<block_class> classes_;
};

} // namespace towpath::kv
