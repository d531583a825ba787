#include <towpath/kv/leader/policy/reuse_model.hpp>

#include <cmath>

namespace towpath::kv {
namespace {

/// What evidence counts for in the next bucket of age.
constexpr float falloff = 0.5F;

/// A trait's correction is half trusted after one request's worth of reuse. A single class needs
/// more, since its three traits have had their say, and what is left is mostly chance.
constexpr float requests_to_trust_a_class = 4;

} // namespace

std::uint16_t reuse_model::number_of(const block_class& traits) {
  auto& number = numbers_[(traits.role * block_class::paces + traits.pace) * block_class::stops +
                          static_cast<std::size_t>(traits.stop)];
  if (number == unclassified) {
    const auto added = classes_.size();
    classes_.ensure(added + 1);
    classes_[added].traits = traits;
    classes_[added].worth = classes_[unclassified].worth;
    number = static_cast<std::uint16_t>(added);
  }
  return number;
}

void reuse_model::forget() {
  for (std::size_t kind = 0; kind < classes_.size(); ++kind)
    classes_[kind] = {.traits = classes_[kind].traits, .worth = classes_[kind].worth};
}

void reuse_model::refit(float memory, float request_blocks) {
  series reuses{};
  series exposure{};
  for (std::size_t kind = 1; kind < classes_.size(); ++kind) {
    auto& own = classes_[kind];
    add_waits(own);
    for (std::size_t at = 0; at < buckets; ++at) {
      reuses[at] += own.reuses[at];
      exposure[at] += own.exposure[at];
    }
  }
  series average{};
  for (std::size_t at = 0; at < reach_; ++at) {
    const auto around = [at](const series& all) {
      return all[at] +
             falloff * ((at > 0 ? all[at - 1] : 0) + (at + 1 < buckets ? all[at + 1] : 0));
    };
    average[at] = around(exposure) > 0 ? around(reuses) / around(exposure) : 0;
  }
  for (std::size_t kind = 0; kind < classes_.size(); ++kind)
    classes_[kind].worth = average;

  correct_by(&block_class::role, block_class::roles, request_blocks);
  correct_by(&block_class::pace, block_class::paces, request_blocks);
  correct_by(&block_class::stop, block_class::stops, request_blocks);
  for (std::size_t kind = 0; kind < classes_.size(); ++kind) {
    auto& own = classes_[kind];
    evidence sum;
    weigh(own, sum);
    const auto factor = correction(sum, request_blocks * requests_to_trust_a_class);
    for (std::size_t at = 0; at < buckets; ++at)
      own.worth[at] *= factor[at];
    rate(own);
    fade(own, memory);
  }
}

/// A wait has spent a bucket's whole width in each bucket before its last.
void reuse_model::add_waits(class_record& own) {
  float closed = 0;
  float open = 0;
  for (auto at = buckets; at-- > 0;) {
    auto& here = own.open[at];
    here.time += open * width_of(at);
    own.exposure[at] = std::max(own.exposure[at] + closed * width_of(at) + here.time, 0.0F);
    closed += own.closed[at];
    open += here.blocks;
    if (at >= reach_ && closed + open > 0)
      reach_ = at + 1;
  }
}

void reuse_model::fade(class_record& own, float memory) const {
  // Evidence that only fades would end as subnormal numbers, on which arithmetic is slow.
  const auto faded = [memory](float amount) { return amount > 1e-6F ? amount * memory : 0; };
  for (std::size_t at = 0; at < reach_; ++at) {
    own.reuses[at] = faded(own.reuses[at]);
    own.exposure[at] = faded(own.exposure[at]) - own.open[at].time;
  }
  own.closed = {};
  own.open = {};
}

/// Corrects the rates by what all classes with the same value of one trait have shown together.
template <class Trait>
void reuse_model::correct_by(Trait trait, std::size_t values, float prior) {
  for (std::size_t value = 0; value < values; ++value) {
    const auto each_class = [&](auto act) {
      for (std::size_t kind = 1; kind < classes_.size(); ++kind)
        if (static_cast<std::size_t>(classes_[kind].traits.*trait) == value)
          act(classes_[kind]);
    };
    evidence sum;
    std::size_t members = 0;
    each_class([&](const class_record& own) {
      weigh(own, sum);
      ++members;
    });
    if (members == 0)
      continue;
    const auto factor = correction(sum, prior);
    each_class([&](class_record& own) {
      for (std::size_t at = 0; at < buckets; ++at)
        own.worth[at] *= factor[at];
    });
  }
}

void reuse_model::weigh(const class_record& own, evidence& sum) {
  for (std::size_t at = 0; at < buckets; ++at) {
    sum.seen[at] += own.reuses[at];
    sum.expected[at] += own.exposure[at] * own.worth[at];
  }
}

/// The reuses that were seen over those that the rates so far expect, with `prior` added to both.
/// Nearby ages count too, for less with each bucket between.
reuse_model::series reuse_model::correction(const evidence& sum, float prior) const {
  evidence younger;
  auto seen = prior;
  auto expected = prior;
  // The prior is carried along inside the running sums, which keeps them from becoming subnormal.
  const auto advance = [&](std::size_t at) {
    seen = seen * falloff + (sum.seen[at] + prior * (1 - falloff));
    expected = expected * falloff + (sum.expected[at] + prior * (1 - falloff));
  };
  for (std::size_t at = 0; at < reach_; ++at) {
    advance(at);
    younger.seen[at] = seen;
    younger.expected[at] = expected;
  }
  series factor{};
  seen = expected = prior;
  for (auto at = reach_; at-- > 0; advance(at))
    factor[at] = (younger.seen[at] + (seen - prior) * falloff) /
                 (younger.expected[at] + (expected - prior) * falloff);
  return factor;
}

/// Turns a class's rates of reuse into its worth.
void reuse_model::rate(class_record& own) const {
  /// Consecutive buckets, for a block that enters the first.
  struct stretch {
    double hits;
    double time;
    double survival;
  };
  // From the oldest age down, a bucket takes in the stretches after it while they raise its rate.
  std::array<stretch, buckets> later;
  std::size_t count = 0;
  for (auto at = reach_; at-- > 0;) {
    const double hazard = own.worth[at];
    const double hits = hazard > 0 ? -std::expm1(-own.worth[at] * width_of(at)) : 0;
    stretch best{hits, hits > 0 ? hits / hazard : width_of(at), 1 - hits};
    while (count > 0 && later[count - 1].hits * best.time > best.hits * later[count - 1].time) {
      const auto& next = later[--count];
      best = {best.hits + best.survival * next.hits, best.time + best.survival * next.time,
              best.survival * next.survival};
    }
    later[count++] = best;
    own.worth[at] = static_cast<float>(best.hits / best.time);
  }
}

} // namespace towpath::kv
