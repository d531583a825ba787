#include <towpath/kv/tiers/checked_medium.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/kv/protocol.hpp>

#include <algorithm>
#include <mutex>

namespace towpath::kv {
namespace {

// Each order in flight has a thread.
constexpr unsigned max_orders_in_flight = 64;

bool is_sound(const inventory& found) {
  return std::ranges::all_of(found.spaces, [](const auto& each) { return is_valid(each); }) &&
         std::ranges::all_of(found.blocks, [&found](const stored_block& each) {
           return each.space < found.spaces.size() && each.record != record_id{};
         });
}

class checked_medium final : public medium {
public:
  checked_medium(std::shared_ptr<medium> inner, medium_traits traits, std::uint64_t size)
      : inner_(std::move(inner)), traits_(std::move(traits)), size_(size) {}

  medium_traits traits() const override { return traits_; }

  /// With none, the leader asks again later.
  std::uint64_t capacity() const override {
    const auto claimed = guarded([&]() -> result<std::uint64_t> { return inner_->capacity(); });
    return claimed ? std::min(*claimed, size_) : 0;
  }

  result<inventory> list(time_point deadline) override {
    auto found = guarded([&] { return inner_->list(deadline); });
    if (found && !is_sound(*found))
      return fail(errc::io, "its inventory has a block with no record, or with no valid space");
    return found;
  }

  status write(const block_space& space, std::span<block_io> blocks) override {
    return guarded([&] { return inner_->write(space, blocks); });
  }

  status read(const block_space& space, std::span<block_io> blocks) override {
    return guarded([&] { return inner_->read(space, blocks); });
  }

  void erase(std::span<const record_id> records) override {
    if (records.empty() || try_to_erase(records))
      return;
    const std::lock_guard lock{mutex_};
    unerased_.insert(unerased_.end(), records.begin(), records.end());
  }

  /// Fails for as long as an erasure does, so that a purge cannot succeed without it.
  status sync(bool through_device_cache) override {
    std::unique_lock lock{mutex_};
    if (!unerased_.empty())
      TOWPATH_CHECK(try_to_erase(unerased_));
    unerased_.clear();
    lock.unlock();
    return guarded([&] { return inner_->sync(through_device_cache); });
  }

  result<std::uint64_t> purge(const std::function<bool(const block_space&)>& takes) override {
    return guarded([&] { return inner_->purge(takes); });
  }

  void interrupt() override {
    static_cast<void>(guarded([this] {
      inner_->interrupt();
      return status{};
    }));
  }

private:
  status try_to_erase(std::span<const record_id> records) {
    return guarded([&] {
      inner_->erase(records);
      return status{};
    });
  }

  std::shared_ptr<medium> inner_;
  medium_traits traits_;
  std::uint64_t size_;
  std::mutex mutex_;
  std::vector<record_id> unerased_;
};

} // namespace

result<std::shared_ptr<medium>> make_checked(std::shared_ptr<medium> inner,
                                             const tier_settings& tier) {
  if (!inner)
    return fail(errc::invalid_argument, "its `open` returned no medium");
  TOWPATH_TRY(traits, guarded([&]() -> result<medium_traits> { return inner->traits(); }));
  if (traits.footprint == nullptr || traits.blocks_per_order == 0 ||
      traits.erasures_per_order == 0 || traits.orders_in_flight == 0 ||
      traits.orders_in_flight > max_orders_in_flight)
    return fail(errc::invalid_argument,
                "its traits need a footprint, a block and an erasure for each order, and from 1 to "
                "{} orders in flight",
                max_orders_in_flight);
  if (traits.name.empty())
    traits.name = tier.name;
  return std::make_shared<checked_medium>(std::move(inner), std::move(traits), tier.size);
}

} // namespace towpath::kv
