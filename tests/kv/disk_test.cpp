#include <support/checks.hpp>
#include <support/temporary_folder.hpp>

#include <towpath/kv/tiers/carry_out.hpp>
#include <towpath/kv/tiers/disk/disk_tier.hpp>

#include <cstring>
#include <random>

namespace towpath::test {
namespace {

using kv::block_outcome;

/// A disk medium on real files, and blocks whose bytes follow from their numbers.
class disk {
public:
  explicit disk(disk_settings settings) : settings_(std::move(settings)) { reopen(); }

  kv::inventory reopen(std::uint64_t size = 0) {
    store = nullptr;
    settings_.size = size != 0 ? size : settings_.size;
    store = must(kv::disk::open_disk(settings_));
    return must(store->list(never));
  }

  kv::storage_report write(std::uint32_t number, std::uint64_t bytes) {
    auto order = order_for(kv::storage_verb::write, number, bytes);
    order.checksums = {number, 7};
    const auto pieces = kv::pieces_of(order, *memory_);
    std::minstd_rand random{number + 1};
    for (const auto& piece : pieces[0])
      std::generate_n(static_cast<std::uint8_t*>(piece.iov_base), piece.iov_len, std::ref(random));
    return carry_out(*store, order, *memory_);
  }

  bool has(std::uint32_t number, std::uint64_t bytes, kv::record_id record) {
    auto order = order_for(kv::storage_verb::read, number, bytes);
    order.blocks[0].record = record;
    const auto report = carry_out(*store, order, *memory_);
    const auto pieces = kv::pieces_of(order, *memory_);
    std::minstd_rand random{number + 1};
    bool same = report.blocks[0] == block_outcome::done && report.checksums[0] == number;
    for (const auto& piece : pieces[0])
      for (const auto byte : std::span{static_cast<std::uint8_t*>(piece.iov_base), piece.iov_len})
        same = same && byte == static_cast<std::uint8_t>(random());
    return same;
  }

  std::shared_ptr<medium> store;

private:
  /// In two pieces of memory, which are often not aligned.
  kv::storage_order order_for(kv::storage_verb verb, std::uint32_t number, std::uint64_t bytes) {
    const auto unit = placing_() % 2 == 0 ? page_size : 64;
    const auto start = placing_() % 4 * unit;
    const auto split = placing_() % bytes / unit * unit;
    kv::storage_order order{.verb = verb, .space = {"m", "r", "t", bytes, 2}, .blocks = {{}}};
    std::memcpy(order.blocks[0].key.bytes.data(), &number, sizeof number);
    order.memory = {
        {},
        {{0, 0, 2}},
        {arena::extent_at(start, split), arena::extent_at(4 * mib, round_up(bytes - split, 64))}};
    return order;
  }

  disk_settings settings_;
  std::shared_ptr<arena> memory_ = must(arena::create(8 * mib, 1, {}));
  std::mt19937_64 placing_{1};
};

std::uint32_t number_of(const kv::stored_block& found) {
  std::uint32_t number = 0;
  std::memcpy(&number, found.key.bytes.data(), sizeof number);
  return number;
}

} // namespace

BOOST_AUTO_TEST_SUITE(disk_test)

BOOST_AUTO_TEST_CASE(blocks_of_any_size_and_alignment_come_back_with_and_without_each_fast_path) {
  for (const bool io_uring : {true, false})
    for (const bool direct : {true, false}) {
      const temporary_folder folder;
      disk tier{{.directories = {folder.path()},
                 .size = 16 * mib,
                 .io_uring = io_uring,
                 .direct = direct}};
      const std::vector<std::uint64_t> sizes{1, 64, 4095, 4096, 4097, 2 * mib, 3'098'112};
      for (std::uint32_t number = 0; number < sizes.size(); ++number)
        BOOST_REQUIRE(tier.write(number, sizes[number]).blocks[0] == block_outcome::done);
      must(tier.store->sync(true));
      const auto found = tier.reopen();
      BOOST_REQUIRE_EQUAL(found.blocks.size(), sizes.size());
      for (std::uint32_t number = 0; number < sizes.size(); ++number)
        BOOST_CHECK(tier.has(number, sizes[number], found.blocks[number].record));
    }
}

BOOST_AUTO_TEST_CASE(recovery_finds_exactly_what_was_written_and_not_erased) {
  struct live {
    std::uint64_t bytes;
    kv::record_id record;
  };
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    const temporary_folder folder;
    disk tier{{{folder.path() + "/a", folder.path() + "/b, c"}, mib}};
    std::mt19937_64 random{seed};
    std::map<std::uint32_t, live> expected;
    for (std::uint32_t number = 0; number < 600; ++number) {
      const auto bytes = 1 + random() % (number / 150 % 2 == 0 ? 4096 : 100'000);
      auto report = tier.write(number, bytes);
      for (; report.blocks[0] == block_outcome::no_room; report = tier.write(number, bytes)) {
        BOOST_REQUIRE(!expected.empty());
        const auto victim = std::next(expected.begin(), random() % expected.size());
        tier.store->erase({&victim->second.record, 1});
        expected.erase(victim);
      }
      expected[number] = {bytes, report.records[0]};
      if (random() % 40 != 0)
        continue;
      must(tier.store->sync(false));
      const auto found = tier.reopen();
      BOOST_REQUIRE_EQUAL(found.blocks.size(), expected.size());
      for (const auto& each : found.blocks)
        BOOST_REQUIRE(tier.has(number_of(each), expected.at(number_of(each)).bytes, each.record));
    }
  }
}

BOOST_AUTO_TEST_CASE(a_pool_keeps_its_blocks_when_it_grows_and_those_that_fit_when_it_shrinks) {
  const temporary_folder folder;
  disk tier{{{folder.path()}, mib}};
  for (std::uint32_t number = 0; number < 100; ++number)
    tier.write(number, 8192);
  must(tier.store->sync(false));
  BOOST_CHECK_EQUAL(tier.reopen(140 * mib).blocks.size(), 100U);
  // These pass the map of the second group.
  for (std::uint32_t number = 100; number < 134; ++number)
    BOOST_REQUIRE(tier.write(number, 4 * mib - 64 * kib).blocks[0] == block_outcome::done);
  must(tier.store->sync(false));
  const auto grown = tier.reopen();
  for (std::uint32_t number = 131; number < 134; ++number)
    BOOST_CHECK(tier.has(number, 4 * mib - 64 * kib, grown.blocks.at(number).record));
  const auto left = tier.reopen(mib / 2);
  BOOST_CHECK(left.blocks.size() > 55 && left.blocks.size() < 64);
  for (const auto& each : left.blocks)
    BOOST_CHECK(tier.has(number_of(each), 8192, each.record));
  BOOST_CHECK_LE(std::filesystem::file_size(folder.path() + "/towpath-0.pool"), mib / 2);
}

BOOST_AUTO_TEST_CASE(a_block_larger_than_any_file_is_refused_without_evicting) {
  const temporary_folder folder;
  disk tier{{{folder.path() + "/a", folder.path() + "/b"}, mib}};
  BOOST_CHECK(tier.write(1, 600 * kib).blocks[0] == block_outcome::unfit);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
