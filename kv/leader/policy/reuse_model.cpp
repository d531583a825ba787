#include <towpath/kv/leader/policy/reuse_model.hpp>

#include <cmath>
#include <utility>

namespace towpath::kv {

double reuse_model::start_of(std::size_t bucket) {
  return bucket < 8 ? static_cast<double>(bucket)
                    : static_cast<double>(std::uint64_t{4 + bucket % 4} << (bucket / 4 - 1));
}

void reuse_model::age_histogram::add(std::uint32_t age) {
  const auto bucket = bucket_of(age);
  count[bucket] += 1;
  age_sum[bucket] += age + 0.5;
}

reuse_model::series reuse_model::age_histogram::exposure() const {
  series spent{};
  double older = 0;
  for (auto bucket = buckets; bucket-- > 0; older += count[bucket])
    spent[bucket] = older * (start_of(bucket + 1) - start_of(bucket)) + age_sum[bucket] -
                    count[bucket] * start_of(bucket);
  return spent;
}

void reuse_model::close(std::size_t kind, std::uint32_t age, bool reused) {
  classes_[kind].closed.add(age);
  classes_[kind].new_reuses[bucket_of(age)] += reused ? 1 : 0;
}

void reuse_model::refit(double memory) {
  series all_reuses{};
  series all_exposure{};
  for (auto& kind : classes_) {
    const auto closed = std::exchange(kind.closed, {}).exposure();
    const auto open = std::exchange(kind.open, {}).exposure();
    for (std::size_t at = 0; at < buckets; ++at) {
      kind.exposure[at] = kind.exposure[at] * memory + closed[at] + open[at] - kind.counted[at];
      kind.reuses[at] = kind.reuses[at] * memory + std::exchange(kind.new_reuses[at], 0);
      all_exposure[at] += kind.exposure[at];
      all_reuses[at] += kind.reuses[at];
    }
    kind.counted = open;
  }
  for (auto& kind : classes_) {
    series hazard{};
    for (std::size_t at = 0; at < buckets; ++at) {
      // Each class starts from an even share of what all have shown, so a rare one is no outlier.
      const auto share = 1 / static_cast<double>(classes_.size());
      const auto exposure = kind.exposure[at] + all_exposure[at] * share;
      hazard[at] = exposure > 0 ? (kind.reuses[at] + all_reuses[at] * share) / exposure : 0;
    }
    rate(kind, hazard);
  }
}

void reuse_model::rate(block_class& kind, const series& hazard) {
  /// Consecutive buckets, for a block that enters the first.
  struct stretch {
    double hits;
    double time;
    double survival;
  };
  // From the oldest age down, a bucket takes in the stretches after it while they raise its rate.
  std::vector<stretch> later;
  for (auto at = buckets; at-- > 0;) {
    const auto width = start_of(at + 1) - start_of(at);
    const auto hits = -std::expm1(-hazard[at] * width);
    stretch best{hits, hazard[at] > 0 ? hits / hazard[at] : width, 1 - hits};
    for (; !later.empty() && later.back().hits * best.time > best.hits * later.back().time;
         later.pop_back())
      best = {best.hits + best.survival * later.back().hits,
              best.time + best.survival * later.back().time, best.survival * later.back().survival};
    later.push_back(best);
    kind.worth[at] = static_cast<float>(best.hits / best.time);
  }
}

} // namespace towpath::kv
