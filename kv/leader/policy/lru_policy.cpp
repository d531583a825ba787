#include <towpath/kv/leader/policy/eviction_policy.hpp>

#include <towpath/core/flat_table.hpp>

namespace towpath::kv {
namespace {

/// A heap, not a list: a parent becomes evictable long after its last use, and must then take its
/// place by that time.
class lru_policy final : public eviction_policy {
public:
  std::string_view name() const override { return "lru"; }

  void on_insert(block_id block) override {
    last_use_.ensure(block + 1);
    position_.ensure(block + 1);
    last_use_[block] = ++clock_;
  }

  void on_use(const block_use& use) override {
    for (auto block = use.blocks.rbegin(); block != use.blocks.rend(); ++block)
      if (*block != no_block)
        last_use_[*block] = ++clock_;
  }

  void set_evictable(block_id block, bool evictable) override {
    if (evictable) {
      heap_.ensure(++size_);
      settle(size_ - 1, {last_use_[block], block});
    } else if (const auto hole = position_[block]; hole != --size_) {
      settle(hole, heap_[size_]);
    }
  }

  std::optional<block_id> victim() override {
    return size_ == 0 ? std::nullopt : std::optional{block_id{heap_[0].block}};
  }

  std::uint64_t rank(block_id block) const override { return last_use_[block]; }

private:
  static constexpr std::size_t arity = 4;

  struct [[gnu::packed]] entry {
    std::uint64_t last_use;
    block_id block;
  };

  /// Moves the hole up or down to where `moving` belongs, and puts it there.
  void settle(std::size_t hole, entry moving) {
    while (hole > 0 && moving.last_use < heap_[(hole - 1) / arity].last_use)
      hole = fill(hole, (hole - 1) / arity);
    for (auto first = hole * arity + 1; first < size_; first = hole * arity + 1) {
      auto oldest = first;
      for (auto child = first + 1; child < std::min(first + arity, size_); ++child)
        oldest = heap_[child].last_use < heap_[oldest].last_use ? child : oldest;
      if (moving.last_use < heap_[oldest].last_use)
        break;
      hole = fill(hole, oldest);
    }
    place(hole, moving);
  }

  std::size_t fill(std::size_t hole, std::size_t from) {
    place(hole, heap_[from]);
    return from;
  }

  void place(std::size_t at, entry placed) {
    heap_[at] = placed;
    position_[placed.block] = static_cast<std::uint32_t>(at);
  }

  std::uint64_t clock_ = 0;
  flat_table<std::uint64_t> last_use_;
  flat_table<std::uint32_t> position_;
  flat_table<entry> heap_;
  std::size_t size_ = 0;
};

} // namespace

std::unique_ptr<eviction_policy> make_lru_policy() {
  return std::make_unique<lru_policy>();
}

backend lru_backend() {
  return {.kind = "policy",
          .name = "lru",
          .operations = {{"evict", {}}},
          .implementation = policy_factory{make_lru_policy}};
}

} // namespace towpath::kv
