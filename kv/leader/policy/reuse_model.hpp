#pragma once

#include <towpath/core/flat_table.hpp>
#include <towpath/kv/leader/policy/block_class.hpp>

#include <algorithm>
#include <array>
#include <bit>

namespace towpath::kv {

/// Learns, for each class of block, how likely a reuse is at each age, and from that what keeping a
/// block is worth. An age is a count of block uses.
///
/// Most classes are too rare to learn alone. So a class starts from the rate of reuse of all
/// blocks, which is corrected in turn by what its role, its pace, its stop reason and the class
/// itself have shown. Each correction counts for as much as there is evidence for it.
class reuse_model {
public:
  /// The number of a block that has no class. It is worth what the average block is.
  static constexpr std::uint16_t unclassified = 0;

  reuse_model() { classes_.ensure(1); }

  /// The `kind` by which the other functions know a class. Only those in use take memory.
  std::uint16_t number_of(const block_class& traits);

  std::size_t classes_in_use() const { return classes_.size(); }

  /// A block's wait has ended: with a reuse, or because it is no longer watched in this class.
  void close(std::size_t kind, std::uint32_t age, bool reused) {
    auto& own = classes_[kind];
    const auto bucket = bucket_of(age);
    own.closed[bucket] += 1;
    own.exposure[bucket] += time_in_bucket(age);
    own.reuses[bucket] += reused ? 1 : 0;
  }

  /// A block that is still waiting. Each is counted anew before every `refit`.
  void count_open(std::size_t kind, std::uint32_t age) {
    auto& open = classes_[kind].open[bucket_of(age)];
    open.blocks += 1;
    open.time += time_in_bucket(age);
  }

  /// What was learned so far keeps the weight `memory`, from 0 to 1. The blocks of a request come
  /// back together, so `request_blocks` of them are only one piece of evidence.
  void refit(float memory, float request_blocks);

  /// Drops all evidence. The classes keep their numbers, and their worth until the next `refit`.
  void forget();

  /// The most hits for each unit of time in the cache that keeping such a block can bring: its
  /// Gittins index.
  float worth(std::size_t kind, std::uint32_t age) const {
    return classes_[kind].worth[bucket_of(age)];
  }

private:
  /// Four to each doubling of the age.
  static constexpr std::size_t buckets = 124;
  using series = std::array<float, buckets>;

  static std::uint32_t shift_of(std::uint32_t age) {
    return std::max<std::uint32_t>(std::bit_width(age), 3) - 3;
  }
  static std::size_t bucket_of(std::uint32_t age) {
    return 4 * shift_of(age) + (age >> shift_of(age));
  }
  static float time_in_bucket(std::uint32_t age) {
    return static_cast<float>(age & ((1U << shift_of(age)) - 1)) + 0.5F;
  }
  static float width_of(std::size_t bucket) {
    return bucket < 8 ? 1 : static_cast<float>(1U << (bucket / 4 - 1));
  }

  struct open_waits {
    float blocks;
    float time;
  };

  struct class_record {
    block_class traits;
    /// The waits that have ended in each bucket since the last fit.
    series closed;
    std::array<open_waits, buckets> open;
    series reuses;
    /// The time that blocks have spent in each bucket. Between fits it lacks that of the open
    /// waits, which the next fit adds in full.
    series exposure;
    /// During a fit, this holds the rate of reuse.
    series worth;
  };

  struct evidence {
    series seen{};
    series expected{};
  };

  void add_waits(class_record& own);
  void fade(class_record& own, float memory) const;
  template <class Trait>
  void correct_by(Trait trait, std::size_t values, float prior);
  static void weigh(const class_record& own, evidence& sum);
  series correction(const evidence& sum, float prior) const;
  void rate(class_record& own) const;

  flat_table<class_record> classes_;
  std::array<std::uint16_t, block_class::roles * block_class::paces * block_class::stops>
      numbers_{};
  /// No block has reached the buckets from here on.
  std::size_t reach_ = 0;
};

} // namespace towpath::kv
