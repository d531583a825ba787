#include <towpath/kv/leader/policy/eviction_policy.hpp>

#include <towpath/core/flat_table.hpp>
#include <towpath/kv/leader/policy/reuse_model.hpp>

#include <cstring>
#include <random>

namespace towpath::kv {
namespace {

// These bound memory and work. What is worth keeping is left to the model.
constexpr std::size_t watched_keys_per_block = 16;
constexpr std::size_t min_watched_keys = std::size_t{1} << 13U;
constexpr std::size_t max_watched_keys = std::size_t{1} << 20U;
constexpr std::size_t ways = 8;
constexpr std::size_t fits_per_turnover = 64;
constexpr std::size_t turnovers_remembered = 2;
constexpr std::size_t candidates = 64;

// A class is a turn of a conversation with the size of its new part, the last block of a turn, or
// the popularity of a block that several chains share.
constexpr std::size_t depths = 6;
constexpr std::size_t growths = 4;
constexpr std::size_t popularities = 8;
constexpr std::size_t classes = depths * growths + depths + popularities;

/// What is known of a key since its last use.
struct visit {
  std::uint32_t time;
  /// Zero for a key that has not been seen.
  std::uint16_t uses;
  std::uint8_t kind;
  /// A load has asked for it, and the store that follows is the same visit.
  bool store_follows;
};

/// A logarithm, up to `levels`.
std::size_t magnitude(std::size_t count, std::size_t levels, std::size_t bits_per_level = 1) {
  return std::min<std::size_t>((std::bit_width(count) + bits_per_level - 1) / bits_per_level,
                               levels - 1);
}

/// Sorts blocks into classes by what their request shows, watches keys for well beyond their
/// eviction, and evicts the block whose class and age promise the fewest hits for its space.
class learned_policy final : public eviction_policy {
public:
  learned_policy() { watched_.ensure(min_watched_keys); }

  std::string_view name() const override { return "learned"; }

  void on_insert(block_id block) override {
    visits_.ensure(block + 1);
    position_.ensure(block + 1);
    visits_[block] = {.time = clock_++};
  }

  void on_use(const block_use& use) override {
    recall(use);
    classify(use);
    clock_ += use.kind == use_kind::repeat ? 0 : fresh_;
    for (std::size_t at = 0; at < request_.size(); ++at)
      remember(use, at);
    last_victim_.reset();
    if (watched_since_fit_ >= watched_.size() / fits_per_turnover)
      refit();
  }

  void set_evictable(block_id block, bool evictable) override {
    if (evictable) {
      leaves_.ensure(leaf_count_ + 1);
      position_[block] = leaf_count_;
      leaves_[leaf_count_++] = newest_leaf_ = block;
    } else {
      newest_leaf_ = newest_leaf_ == block ? no_block : newest_leaf_;
      const auto moved = leaves_[position_[block]] = leaves_[--leaf_count_];
      position_[moved] = position_[block];
    }
  }

  std::optional<block_id> victim() override {
    if (leaf_count_ == 0)
      return std::nullopt;
    // The newest leaf is often the last victim's parent, and then no better than that was.
    auto worst = newest_leaf_ != no_block ? newest_leaf_ : leaves_[0];
    auto lowest = standing(worst);
    if (last_victim_ == lowest)
      return worst;
    for (std::size_t drawn = 0; drawn < std::min<std::size_t>(leaf_count_, candidates); ++drawn) {
      const auto other = leaves_[leaf_count_ <= candidates ? drawn : random_() % leaf_count_];
      if (const auto rank = standing(other); rank < lowest)
        std::tie(worst, lowest) = std::pair{other, rank};
    }
    last_victim_ = lowest;
    return worst;
  }

  std::uint64_t rank(block_id block) const override {
    const auto [worth, youth] = standing(block);
    return std::uint64_t{std::bit_cast<std::uint32_t>(worth)} << 32U | youth;
  }

private:
  struct watched_key {
    std::uint32_t hash;
    visit last;
  };

  /// Lower goes first. Among equals that is the oldest.
  using ranking = std::pair<float, std::uint32_t>;

  ranking standing(block_id block) const {
    const auto age = clock_ - visits_[block].time;
    return {model_.worth(visits_[block].kind, age), ~age};
  }

  static std::uint64_t bits_of(const block_key& key) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &key.bytes[8], sizeof bits);
    return bits;
  }

  /// A large cache watches only a share of the keys.
  bool is_watched(const block_key& key) const {
    return (bits_of(key) >> 32U) % unwatched_factor_ == 0;
  }

  /// The key's slot, or the one that it would take.
  watched_key& slot_for(std::uint32_t hash) {
    auto* const set = &watched_[hash % (watched_.size() / ways) * ways];
    auto* oldest = set;
    for (auto* slot = set; slot != set + ways; ++slot) {
      if (slot->last.uses == 0 || slot->hash == hash)
        return *slot;
      oldest = clock_ - slot->last.time > clock_ - oldest->last.time ? slot : oldest;
    }
    return *oldest;
  }

  /// Fills `request_` with the keys' last visits.
  void recall(const block_use& use) {
    request_.assign(use.keys.size(), {});
    for (auto at = request_.size(); at-- > 0;) {
      auto& last = request_[at];
      if (use.blocks[at] != no_block)
        last = visits_[use.blocks[at]];
      if (last.uses != 0)
        continue;
      if (is_watched(use.keys[at])) {
        const auto hash = static_cast<std::uint32_t>(bits_of(use.keys[at]));
        if (const auto& slot = slot_for(hash); slot.hash == hash)
          last = slot.last;
      } else if (at + 1 < request_.size()) {
        last = request_[at + 1];
      }
    }
  }

  static bool is_new_visit(const visit& last, use_kind kind) {
    return last.uses == 0 || kind == use_kind::load ||
           (kind == use_kind::store && !last.store_follows);
  }

  /// Gives each key of `request_` the class for its next wait.
  void classify(const block_use& use) {
    // Each earlier turn of a conversation left a step in the counts along its chain.
    std::size_t depth = 0;
    std::size_t unseen = 0;
    for (std::size_t at = 0; at < request_.size(); ++at) {
      unseen += request_[at].uses == 0 ? 1 : 0;
      const auto next = at + 1 < request_.size() ? request_[at + 1].uses : 0;
      depth += request_[at].uses > next ? 1 : 0;
    }
    const auto turn = std::min(depth, depths - 1);
    fresh_ = 0;
    for (auto& last : request_) {
      if (!is_new_visit(last, use.kind))
        continue;
      ++fresh_;
      const bool shared = last.uses > depth;
      const bool tip = &last == &request_.back() && last.uses == 0;
      last.kind = static_cast<std::uint8_t>(shared ? depths * growths + depths +
                                                         magnitude(last.uses / 2, popularities)
                                            : tip ? depths * growths + turn
                                                  : turn * growths + magnitude(unseen, growths, 2));
    }
  }

  void remember(const block_use& use, std::size_t at) {
    auto next = request_[at];
    const bool fresh = is_new_visit(next, use.kind);
    next.uses = static_cast<std::uint16_t>(std::min(next.uses + (fresh ? 1 : 0), UINT16_MAX));
    next.store_follows =
        use.kind == use_kind::load || (use.kind == use_kind::repeat && next.store_follows);
    next.time = clock_;
    if (use.blocks[at] != no_block)
      visits_[use.blocks[at]] = next;
    if (!is_watched(use.keys[at]))
      return;
    const auto hash = static_cast<std::uint32_t>(bits_of(use.keys[at]));
    auto& slot = slot_for(hash);
    if (!fresh && slot.hash == hash && slot.last.uses != 0) {
      slot.last.store_follows = next.store_follows;
      return;
    }
    if (slot.last.uses != 0)
      model_.close(slot.last.kind, clock_ - slot.last.time, slot.hash == hash);
    slot = {hash, next};
    ++watched_since_fit_;
  }

  void refit() {
    watched_since_fit_ = 0;
    const auto wanted = std::bit_ceil(visits_.size() * watched_keys_per_block);
    const auto factor = std::max<std::size_t>(wanted / max_watched_keys, 1);
    // Keys that fall out of the sample would pass for ones that are never reused.
    if (std::exchange(unwatched_factor_, factor) != factor) {
      watched_ = {};
      watched_.ensure(max_watched_keys);
      model_ = reuse_model{classes};
    }
    if (watched_.size() < std::min(wanted, max_watched_keys))
      grow(std::min(wanted, max_watched_keys));
    for (std::size_t at = 0; at < watched_.size(); ++at)
      if (const auto& last = watched_[at].last; last.uses != 0)
        model_.count_open(last.kind, clock_ - last.time);
    model_.refit(1 - 1.0 / (turnovers_remembered * fits_per_turnover));
  }

  void grow(std::size_t slots) {
    const auto old = std::exchange(watched_, {});
    watched_.ensure(slots);
    for (std::size_t at = 0; at < old.size(); ++at)
      if (old[at].last.uses != 0)
        slot_for(old[at].hash) = old[at];
  }

  std::uint32_t clock_ = 0;
  reuse_model model_{classes};
  flat_table<watched_key> watched_;
  std::size_t unwatched_factor_ = 1;
  std::size_t watched_since_fit_ = 0;
  flat_table<visit> visits_;
  flat_table<std::uint32_t> position_;
  flat_table<block_id> leaves_;
  std::uint32_t leaf_count_ = 0;
  block_id newest_leaf_ = no_block;
  std::optional<ranking> last_victim_;
  std::vector<visit> request_;
  std::uint32_t fresh_ = 0;
  std::minstd_rand random_;
};

} // namespace

std::unique_ptr<eviction_policy> make_learned_policy() {
  return std::make_unique<learned_policy>();
}

backend learned_backend() {
  return {.kind = "policy",
          .name = "learned",
          .priority = 100,
          .operations = {{"evict", {}}},
          .implementation = policy_factory{make_learned_policy}};
}

} // namespace towpath::kv
