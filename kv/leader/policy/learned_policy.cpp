#include <towpath/kv/leader/policy/eviction_policy.hpp>

#include <towpath/kv/leader/next_table.hpp>
#include <towpath/kv/leader/policy/reuse_model.hpp>

#include <cmath>
#include <cstring>
#include <random>

namespace towpath::kv {
namespace {

// These bound memory and work. What is worth keeping is left to the model.
constexpr std::size_t watched_keys_per_block = 16;
constexpr std::size_t min_watched_keys = std::size_t{1} << 13U;
constexpr std::size_t max_watched_keys = std::size_t{1} << 20U;
constexpr std::size_t bytes_paged_in_per_fit = 2 * mib;
constexpr std::size_t ways = 8;
constexpr std::size_t fits_per_turnover = 64;
constexpr std::size_t min_keys_per_fit_and_class = 16;
constexpr std::size_t turnovers_remembered = 4;
constexpr std::size_t candidates = 64;

/// Sorts blocks into classes by what their request shows, watches keys for well beyond their
/// eviction, and evicts the block whose class and age promise the fewest hits for its space.
class learned_policy final : public eviction_policy {
public:
  learned_policy() { watched_.ensure(min_watched_keys); }

  std::string_view name() const override { return "learned"; }

  void on_insert(block_id block) override {
    visits_.ensure(block + 1);
    position_.ensure(block + 1);
    visits_[block] = {.time = clock_};
  }

  void on_use(const block_use& use) override { record(use, std::nullopt); }

  void on_stop(std::span<const block_key> keys, std::span<const block_id> blocks,
               stop_reason why) override {
    record({use_kind::repeat, keys, blocks}, why);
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
    const auto [value, youth] = standing(block);
    return std::uint64_t{std::bit_cast<std::uint32_t>(value)} << 32U | youth;
  }

  std::uint32_t clock() const override { return clock_; }

  std::uint16_t class_of(std::size_t at) const override {
    return at < request_.size() ? request_[at].kind : reuse_model::unclassified;
  }

  float worth(std::uint16_t kind, std::uint32_t age) const override {
    return model_.worth(kind, age);
  }

  /// It never shrinks, since a restart of a member would otherwise cost what has been learned.
  void on_cluster_size(std::size_t nodes) override { nodes_ = std::max(nodes_, nodes); }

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
    return ((bits_of(key) >> 32U) & (unwatched_factor_ - 1)) == 0;
  }

  /// The key's slot, or the one that it would take.
  watched_key& slot_for(std::uint32_t hash) {
    auto* const set = &watched_[(hash & (watched_.size() / ways - 1)) * ways];
    auto* oldest = set;
    for (auto* slot = set; slot != set + ways; ++slot) {
      if (slot->last.uses == 0 || slot->hash == hash)
        return *slot;
      oldest = clock_ - slot->last.time > clock_ - oldest->last.time ? slot : oldest;
    }
    return *oldest;
  }

  /// A stop hint is no visit of its own. But it names the whole chain, which an engine may have
  /// loaded and stored in pieces, so all of that is classified again and starts its wait now.
  void record(const block_use& use, std::optional<stop_reason> stop) {
    recall(use);
    const auto pace = count_visits(use.kind);
    classify(pace, stop);
    const auto watched_before = watched_since_fit_;
    for (std::size_t at = 0; at < request_.size(); ++at)
      remember(use, at, stop.has_value());
    requests_since_fit_ += watched_since_fit_ != watched_before ? 1 : 0;
    last_victim_.reset();
    if (watched_since_fit_ >= std::max(watched_.size() / fits_per_turnover,
                                       model_.classes_in_use() * min_keys_per_fit_and_class))
      refit();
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

  /// Counts the request as a use of the keys for which it is a new visit, and moves the clock on by
  /// as many. Returns the chain's pace, which its deepest key that was known before has.
  std::uint32_t count_visits(use_kind kind) {
    is_fresh_.resize(request_.size());
    std::uint32_t fresh = 0;
    const visit* deepest = nullptr;
    for (std::size_t at = 0; at < request_.size(); ++at) {
      auto& key = request_[at];
      const bool is_new = is_new_visit(key, kind);
      is_fresh_[at] = is_new ? 1 : 0;
      fresh += is_fresh_[at];
      if (is_new && key.uses < visit::max_uses)
        ++key.uses;
      deepest = key.uses > 1 ? &key : deepest;
    }
    std::uint32_t pace = deepest != nullptr ? deepest->pace : 0;
    if (deepest != nullptr && is_fresh_[deepest - request_.data()] != 0)
      pace = request_shape::next_pace(pace, clock_ - deepest->time);
    clock_ += kind == use_kind::repeat ? 0 : fresh;
    return pace;
  }

  /// Gives the keys of `request_` the class for their next wait.
  void classify(std::uint32_t pace, std::optional<stop_reason> stop) {
    if (!stop && std::ranges::find(is_fresh_, 1) == is_fresh_.end())
      return;
    const request_shape shape{request_, pace, stop.value_or(stop_reason::unknown)};
    std::uint32_t uses = 0;
    std::uint16_t kind = reuse_model::unclassified;
    for (std::size_t at = 0; at < request_.size(); ++at) {
      auto& key = request_[at];
      if (!stop && is_fresh_[at] == 0)
        continue;
      // Neighbours with the same count have the same class, and most have the same count.
      if (const bool is_last = at + 1 == request_.size(); key.uses != uses || is_last)
        kind = model_.number_of(shape.class_of(key, is_last));
      uses = key.uses;
      key.kind = kind & visit::max_kind;
      key.pace = (uses > 1 || shape.passes_on_pace() ? pace : 0) & visit::max_pace;
    }
  }

  void remember(const block_use& use, std::size_t at, bool has_stopped) {
    auto next = request_[at];
    const bool fresh = is_fresh_[at] != 0;
    next.store_follows = use.kind == use_kind::load ||
                         (use.kind == use_kind::repeat && next.store_follows && !has_stopped);
    next.time = clock_;
    if (use.blocks[at] != no_block)
      visits_[use.blocks[at]] = next;
    if (!is_watched(use.keys[at]))
      return;
    const auto hash = static_cast<std::uint32_t>(bits_of(use.keys[at]));
    auto& slot = slot_for(hash);
    const bool is_known = slot.hash == hash && slot.last.uses != 0;
    if (is_known && !fresh && !has_stopped) {
      slot.last.store_follows = next.store_follows;
      return;
    }
    if (slot.last.uses != 0)
      model_.close(slot.last.kind, clock_ - slot.last.time, is_known && fresh);
    slot = {hash, next};
    watched_since_fit_ += fresh || !is_known ? 1 : 0;
  }

  void refit() {
    const auto keys = static_cast<float>(std::exchange(watched_since_fit_, 0));
    const auto requests = static_cast<float>(std::exchange(requests_since_fit_, 0));
    const auto wanted = std::bit_ceil(visits_.size() * nodes_ * watched_keys_per_block);
    if (const auto slots = std::min(wanted, max_watched_keys);
        watched_.size() < slots && larger_.prepare(slots, bytes_paged_in_per_fit))
      grow(slots);
    const auto factor = watched_.size() == max_watched_keys ? wanted / max_watched_keys : 1;
    // Keys that fall out of the sample would pass for ones that are never reused.
    if (std::exchange(unwatched_factor_, factor) != factor) {
      std::fill_n(&watched_[0], watched_.size(), watched_key{});
      model_.forget();
    }
    for (std::size_t at = 0; at < watched_.size(); ++at)
      if (const auto& last = watched_[at].last; last.uses != 0)
        model_.count_open(last.kind, clock_ - last.time);
    const auto remembered = static_cast<float>(turnovers_remembered * watched_.size());
    model_.refit(std::exp(-keys / remembered), keys / requests);
  }

  void grow(std::size_t slots) {
    const auto old = std::exchange(watched_, larger_.take(slots));
    for (std::size_t at = 0; at < old.size(); ++at)
      if (old[at].last.uses != 0)
        slot_for(old[at].hash) = old[at];
  }

  /// Counts visits, hit or miss, so a gap has the same length whatever the tier holds.
  std::uint32_t clock_ = 0;
  reuse_model model_;
  flat_table<watched_key> watched_;
  next_table<watched_key> larger_;
  /// A block stays while the keys of all these nodes go by, so as many times more are watched.
  std::size_t nodes_ = 1;
  std::size_t unwatched_factor_ = 1;
  std::size_t watched_since_fit_ = 0;
  std::size_t requests_since_fit_ = 0;
  flat_table<visit> visits_;
  flat_table<std::uint32_t> position_;
  flat_table<block_id> leaves_;
  std::uint32_t leaf_count_ = 0;
  block_id newest_leaf_ = no_block;
  std::optional<ranking> last_victim_;
  std::vector<visit> request_;
  /// For each key of `request_`, whether this is a new visit.
  std::vector<std::uint8_t> is_fresh_;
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
