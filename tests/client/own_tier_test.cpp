#include <support/served_node.hpp>
#include <support/temporary_folder.hpp>

#include <towpath/core/units.hpp>
#include <towpath/kv/object_medium.hpp>

#include <atomic>
#include <cstring>
#include <mutex>

namespace towpath::test {
namespace {

enum class fault { none, error, exception, flipped_bit, too_short, too_long, other_object, lost };

/// What outlives a node: the objects, and how the tier misbehaves.
struct shelf {
  std::size_t size() {
    const std::lock_guard lock{mutex};
    return objects.size();
  }

  std::mutex mutex;
  std::map<std::string, std::vector<std::byte>> objects;
  std::atomic<fault> trouble{fault::none};
  std::atomic<int> reads{0};
};

class map_tier final : public object_medium {
public:
  explicit map_tier(std::shared_ptr<shelf> kept) : shelf_(std::move(kept)) {}

  result<std::vector<std::string>> names(time_point) override {
    if (auto reached = reach(); !reached)
      return reached.error();
    const std::lock_guard lock{shelf_->mutex};
    std::vector<std::string> found;
    // Twice, as a scan of a database may give them.
    for (const auto& [name, bytes] : shelf_->objects)
      found.insert(found.end(), 2, name);
    return found;
  }

  status put(const std::string& name, std::span<const std::byte> bytes) override {
    const std::lock_guard lock{shelf_->mutex};
    shelf_->objects[name].assign(bytes.begin(), bytes.end());
    return reach();
  }

  status get(const std::string& name, const object_reader& reader) override {
    if (auto reached = reach(); !reached)
      return reached;
    ++shelf_->reads;
    const std::lock_guard lock{shelf_->mutex};
    auto& objects = shelf_->objects;
    const auto trouble = shelf_->trouble.load();
    auto found = objects.find(name);
    if (found == objects.end() || trouble == fault::lost)
      return error{errc::not_found, "no such object"};
    if (trouble == fault::other_object && ++found == objects.end())
      found = objects.begin();
    auto bytes = found->second;
    bytes.back() ^= static_cast<std::byte>(trouble == fault::flipped_bit);
    bytes.resize(bytes.size() + (trouble == fault::too_long) - (trouble == fault::too_short));
    reader.receive(0, bytes);
    return {};
  }

  status remove(const std::string& name) override {
    if (auto reached = reach(); !reached)
      return reached;
    const std::lock_guard lock{shelf_->mutex};
    shelf_->objects.erase(name);
    return {};
  }

private:
  status reach() const {
    if (shelf_->trouble == fault::exception)
      throw std::runtime_error{"the shelf fell"};
    return shelf_->trouble == fault::error ? error{errc::internal, "the shelf fell"} : status{};
  }

  std::shared_ptr<shelf> shelf_;
};

/// A `medium` with no help from `object_medium`, which keeps one block and gives it for any other.
class last_block_tier final : public medium {
public:
  explicit last_block_tier(bool gives_records) : gives_records_(gives_records) {}

  result<kv::inventory> list(time_point) override { return kv::inventory{}; }
  void erase(std::span<const kv::record_id>) override {}
  status sync(bool) override { return {}; }

  status write(const kv::block_space&, std::span<kv::block_io> blocks) override {
    const std::lock_guard lock{mutex_};
    auto& io = blocks[0];
    bytes_.clear();
    for (const auto& piece : io.pieces)
      bytes_.append(static_cast<const char*>(piece.iov_base), piece.iov_len);
    checksums_ = io.checksums;
    cells_.assign(io.checksums.cells.begin(), io.checksums.cells.end());
    io.block.record = kv::record_id{gives_records_ ? ++last_record_ : 0};
    io.outcome = kv::block_outcome::done;
    return {};
  }

  status read(const kv::block_space&, std::span<kv::block_io> blocks) override {
    const std::lock_guard lock{mutex_};
    auto& io = blocks[0];
    std::size_t at = 0;
    for (const auto& piece : io.pieces)
      at += bytes_.copy(static_cast<char*>(piece.iov_base), piece.iov_len, at);
    io.checksums.key = checksums_.key;
    io.checksums.whole = checksums_.whole;
    std::ranges::copy(cells_, io.checksums.cells.begin());
    io.outcome = kv::block_outcome::done;
    return {};
  }

private:
  bool gives_records_;
  std::mutex mutex_;
  std::string bytes_;
  kv::block_checksums checksums_;
  std::vector<std::uint64_t> cells_;
  std::uint64_t last_record_ = 0;
};

constexpr std::size_t blocks = 8;

struct own_tier {
  static std::shared_ptr<shelf> add_tier(const std::string& name, int priority) {
    auto kept = std::make_shared<shelf>();
    must(register_tier(
        {.name = name,
         .keys = {"colour"},
         .open = [kept](const tier_settings&) { return std::make_shared<map_tier>(kept); },
         .priority = priority}));
    return kept;
  }

  result<std::unique_ptr<server>> try_to_start() const {
    return server::start(config, server::reach::control_port);
  }

  void restart() {
    cache.reset();
    node = nullptr;
    node = must(try_to_start());
    cache = must(kv_cache::connect(node->address(), model, {.credentials = config.credentials}));
  }

  kv_keys keys_of(token_id number, std::size_t count = blocks) const {
    return must(cache->keys(prompt(number, count)));
  }

  void store(token_id number, std::size_t count = blocks) {
    const kv_data data{model, count * block_tokens, number};
    BOOST_REQUIRE_EQUAL(must(cache->store(keys_of(number, count), data.tensors())).stored, count);
  }

  /// Returns how many blocks came, which must all be right.
  std::size_t load(token_id number, std::size_t count = blocks) {
    const kv_data into{model, count * block_tokens};
    const auto found = must(cache->load(keys_of(number, count), into.tensors()));
    BOOST_CHECK(into.equals({model, count * block_tokens, number}, found * block_tokens));
    return found;
  }

  bool reports(const std::string& words) const {
    return eventually([&] {
      return must(node_status(node->address(), config.credentials)).find(words) !=
             std::string::npos;
    });
  }

  std::shared_ptr<shelf> kept = add_tier("map", 30);
  kv_model model = small_model();
  node_config config{.listen = "127.0.0.1:0",
                     .memory = blocks * 4096,
                     .policy = "lru",
                     .credentials = test_credentials(),
                     .tiers = {{"map", mib}}};
  std::unique_ptr<server> node;
  std::optional<kv_cache> cache;
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(own_tier_test, own_tier)

BOOST_AUTO_TEST_CASE(blocks_come_back_after_eviction_and_after_a_restart) {
  kept->objects["a note"] = {};
  restart();
  for (const token_id number : {1U, 2U}) {
    store(number);
    must(cache->flush());
  }
  BOOST_CHECK(must(cache->sources(keys_of(1))) == std::vector(blocks, kv_source::unknown));
  BOOST_CHECK_EQUAL(load(1), blocks);
  restart();
  must(cache->flush());
  BOOST_CHECK_EQUAL(load(2) + load(1), 2 * blocks);
  must(purge_node(node->address(), {}, config.credentials));
  BOOST_CHECK(load(1) == 0 && kept->size() == 1);
}

BOOST_AUTO_TEST_CASE(the_tier_stays_within_its_size_and_expires_its_blocks) {
  config.tiers[0].size = 50'000;
  config.ttl = 2s;
  restart();
  for (const token_id number : {1U, 2U, 3U}) {
    store(number);
    must(cache->flush());
    BOOST_CHECK(kept->size() != 0 && kept->size() * 4096 <= 50'000);
  }
  BOOST_CHECK(eventually([&] { return kept->size() == 0; }));
}

BOOST_AUTO_TEST_CASE(loads_try_tiers_by_priority_whatever_their_order_in_the_settings) {
  const auto faster = add_tier("faster_map", 60);
  config.tiers.push_back({"faster_map", mib});
  restart();
  store(1);
  restart();
  const int before = kept->reads;
  BOOST_CHECK(load(1) == blocks && kept->size() == blocks && kept->reads == before);
  faster->trouble = fault::error;
  restart();
  BOOST_CHECK_EQUAL(load(1), blocks);
}

BOOST_AUTO_TEST_CASE(wrong_bytes_are_a_miss) {
  token_id number = 0;
  for (const auto trouble :
       {fault::flipped_bit, fault::too_short, fault::too_long, fault::other_object, fault::lost}) {
    kept->trouble = fault::none;
    restart();
    store(++number);
    restart();
    BOOST_REQUIRE(must(cache->contains(keys_of(number))).at(0));
    kept->trouble = trouble;
    BOOST_CHECK_EQUAL(load(number), 0U);
    BOOST_CHECK(!must(cache->contains(keys_of(number))).at(0));
  }
}

BOOST_AUTO_TEST_CASE(another_blocks_bytes_are_a_miss_even_with_their_own_checksums) {
  must(register_tier(
      {"last", {}, [](const auto&) { return std::make_shared<last_block_tier>(true); }}));
  config.tiers = {{"last", mib}};
  config.memory = 4096;
  restart();
  for (const token_id number : {1U, 2U}) {
    store(number, 1);
    must(cache->flush());
  }
  BOOST_CHECK_EQUAL(load(1, 1), 0U);
  BOOST_CHECK_EQUAL(load(2, 1), 1U);
}

BOOST_AUTO_TEST_CASE(a_write_that_gives_no_record_has_failed) {
  must(register_tier(
      {"vague", {}, [](const auto&) { return std::make_shared<last_block_tier>(false); }}));
  config.tiers = {{"vague", mib}};
  restart();
  store(1);
  BOOST_CHECK(fails(cache->flush(), errc::io, "the vague tier: its write succeeded, but"));
}

BOOST_AUTO_TEST_CASE(a_failing_tier_is_passed_over_until_it_works_again) {
  token_id number = 0;
  for (const auto trouble : {fault::error, fault::exception}) {
    const auto code = trouble == fault::error ? errc::internal : errc::io;
    restart();
    kept->trouble = trouble;
    store(++number);
    BOOST_CHECK(fails(cache->flush(), code, "the shelf fell"));
    BOOST_CHECK(reports("the shelf fell") && load(number) == blocks);
    kept->trouble = fault::none;
    must(cache->flush());

    restart();
    kept->trouble = trouble;
    BOOST_CHECK(load(number) == 0 && reports("the shelf fell"));
    restart();
    BOOST_CHECK(load(number) == 0 && reports("the shelf fell"));
    kept->trouble = fault::none;
    BOOST_CHECK(eventually([&] { return load(number) == blocks; }));
  }
}

BOOST_AUTO_TEST_CASE(a_purge_kept_in_a_tiers_folder_reaches_a_node_that_was_away) {
  const temporary_folder folder;
  must(register_tier(
      {.name = "lasting",
       .open =
           [](const tier_settings&) {
             return std::make_shared<map_tier>(std::make_shared<shelf>());
           },
       .state_folder = [path = folder.path()](const tier_settings&) { return path; }}));
  restart();
  store(1);
  must(cache->flush());
  cache.reset();
  node = nullptr;

  auto other_config = config;
  other_config.tiers = {{"lasting", mib}};
  auto other = must(server::start(other_config, server::reach::control_port));
  must(purge_node(other->address(), {}, config.credentials));
  other = nullptr;
  other = must(server::start(other_config, server::reach::control_port));

  BOOST_TEST(kept->size() == blocks);
  config.cluster.join = other->address();
  restart();
  BOOST_TEST(load(1) == 0U);
}

BOOST_AUTO_TEST_CASE(bad_settings_are_refused_with_the_cause) {
  const auto check = [this](std::vector<tier_settings> tiers) {
    config.tiers = std::move(tiers);
    return config.validate();
  };
  const auto invalid = errc::invalid_argument;
  must(check({{"map", mib, {{"colour", "red"}, {"colour.1", "blue"}}}}));
  BOOST_CHECK(fails(check({{"tape", mib}}), errc::not_found, "named \"tape\"; known: memory, "));
  BOOST_CHECK(
      fails(check({{"map", mib, {{"color", "red"}}}}), invalid,
            "the map tier: it has no setting \"color\"; it takes size, wait, filter, colour"));
  BOOST_CHECK(fails(check({{"map"}}), invalid, "the map tier: it needs a size"));
  BOOST_CHECK(fails(check({{"map", mib, {}, -1s}}), invalid, "its wait must be"));
  BOOST_CHECK(fails(check({{"map", mib}, {"map", mib}}), invalid, "the map tier is given twice"));
  BOOST_CHECK(fails(check({{"memory", mib}}), invalid, "the setting memory"));
  BOOST_CHECK(fails(check({{"", mib}}), invalid, "only lower-case letters"));
  BOOST_CHECK(fails(check({{"disk", mib}}), invalid, "the disk tier: it needs a path"));
  BOOST_CHECK(fails(register_tier({"No name"}), invalid, "only lower-case letters"));
  BOOST_CHECK(fails(register_tier({"closed"}), invalid, "needs a function to open it"));
}

BOOST_AUTO_TEST_CASE(a_tier_that_cannot_be_opened_stops_the_start_with_an_error) {
  must(register_tier({"broken", {"how"}, [](const tier_settings& tier) {
                        if (tier.settings.at("how") == "throw")
                          throw std::runtime_error{"no shelf"};
                        return std::shared_ptr<medium>{};
                      }}));
  config.tiers = {{"broken", mib, {{"how", "throw"}}}};
  BOOST_CHECK(fails(try_to_start(), errc::io, "the broken tier: it threw an exception: no shelf"));
  config.tiers[0].settings["how"] = "null";
  BOOST_CHECK(fails(try_to_start(), errc::invalid_argument, "returned no medium"));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
