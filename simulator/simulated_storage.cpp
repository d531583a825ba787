#include <towpath/simulator/simulated_storage.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/setting_values.hpp>
#include <towpath/kv/tiers/disk/disk_medium.hpp>

#include <algorithm>

namespace towpath::simulator {
namespace {

constexpr std::size_t sector_bytes = 512;

/// Takes one block an order, and is sometimes out of reach.
class remote_medium final : public medium {
public:
  remote_medium(simulation& run, std::shared_ptr<medium> inner)
      : run_(run), inner_(std::move(inner)) {}

  medium_traits traits() const override {
    return {.name = "s3",
            .source = kv_source::s3,
            .footprint = inner_->traits().footprint,
            .orders_in_flight = 3,
            .erasures_per_order = 2};
  }

  std::uint64_t capacity() const override { return inner_->capacity(); }
  void erase(std::span<const kv::record_id> records) override { inner_->erase(records); }

  result<kv::inventory> list(time_point deadline) override {
    TOWPATH_CHECK(reach());
    return inner_->list(deadline);
  }

  status write(const kv::block_space& space, std::span<kv::block_io> blocks) override {
    TOWPATH_CHECK(reach());
    return inner_->write(space, blocks);
  }

  status read(const kv::block_space& space, std::span<kv::block_io> blocks) override {
    TOWPATH_CHECK(reach());
    return inner_->read(space, blocks);
  }

  status sync(bool through_device_cache) override {
    TOWPATH_CHECK(reach());
    return inner_->sync(through_device_cache);
  }

private:
  status reach() {
    return run_.injected_error() ? fail(errc::unreachable, "an injected outage") : status{};
  }

  simulation& run_;
  std::shared_ptr<medium> inner_;
};

} // namespace

std::shared_ptr<medium> simulated_storage::open(const tier_settings& tier) {
  const auto sabotage = [&run = run_](kv::disk::file_direction direction,
                                      kv::disk::file_operation& operation) {
    if (!run.injected_error())
      return;
    const bool tears = direction == kv::disk::file_direction::write && run.chance(0.7);
    run.note(tears ? "a write tears" : "a file fails");
    if (tears)
      operation.bytes = operation.bytes.first(run.random(operation.bytes.size()) / 64 * 64);
    else
      operation.failure = run.chance(0.5) ? EIO : ENOSPC;
  };
  const bool remote = tier.name == "s3";
  const auto places = list_in(tier.settings, remote ? "url" : "path");
  std::vector<std::unique_ptr<kv::disk::block_file>> pool;
  for (const auto& place : places) {
    const auto [file, fresh] = files_.try_emplace(place, std::make_shared<file_contents>());
    pool.push_back(std::make_unique<kv::disk::block_file>(
        std::make_unique<memory_file>(file->second, sabotage), tier.size / places.size()));
  }
  auto store = kv::disk::make_disk_medium(std::move(pool));
  return remote ? std::make_shared<remote_medium>(run_, store) : store;
}

void simulated_storage::lose_power() {
  for (auto& [name, file] : files_) {
    file->durable.resize(file->bytes.size());
    for (std::size_t at = 0; at + sector_bytes <= file->bytes.size(); at += sector_bytes)
      if (run_.chance(0.3))
        std::copy_n(&file->durable[at], sector_bytes, &file->bytes[at]);
  }
}

void simulated_storage::flip_a_bit() {
  for (auto& [name, file] : files_)
    // Small blocks and headers lie at the start of their pages.
    if (const auto pages = file->bytes.size() / page_size; pages != 0)
      file->bytes[run_.random(pages) * page_size + run_.random(512)] ^= std::byte{1}
                                                                        << run_.random(8);
}

} // namespace towpath::simulator
