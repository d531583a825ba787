#include <towpath/kv/object_medium.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/core/os/thread_pool.hpp>
#include <towpath/core/units.hpp>
#include <towpath/kv/tiers/object_format.hpp>

#include <algorithm>
#include <atomic>
#include <set>
#include <unordered_map>

namespace towpath {
namespace {

using kv::block_io;
using kv::block_outcome;
using kv::block_space;
using kv::object_name;
using kv::record_id;

// The limit of one PUT in S3.
constexpr std::uint64_t max_object_bytes = 5 * gib;

// So that the size also bounds the index.
constexpr std::uint64_t min_footprint = 4 * kib;

std::uint64_t object_footprint(const block_space& space) noexcept {
  return std::max(kv::object_header_bytes(space) + space.block_bytes, min_footprint);
}

/// Copies `bytes` to their `position` in the pieces. False if they do not fit.
bool scatter(std::span<const iovec> pieces, std::uint64_t position,
             std::span<const std::byte> bytes) {
  for (const auto& piece : pieces) {
    const auto skipped = std::min(position, piece.iov_len);
    const auto size = std::min(bytes.size(), piece.iov_len - skipped);
    std::copy_n(bytes.data(), size, static_cast<std::byte*>(piece.iov_base) + skipped);
    bytes = bytes.subspan(size);
    position -= skipped;
  }
  return bytes.empty();
}

} // namespace

/// Which object each record is, and which objects are still to be removed.
class object_medium::catalog {
public:
  explicit catalog(object_medium& objects) : objects_(objects) {}

  result<kv::inventory> list(time_point deadline) {
    auto known = begin_listing();
    const auto groups = guarded([&] { return survey(deadline); });
    kv::inventory all;
    for (std::size_t at = 0; groups && at < groups->size(); ++at)
      add_group((*groups)[at], known, all);
    std::unique_lock lock{mutex_};
    touched_.reset();
    TOWPATH_CHECK(groups);
    // The rest are gone, and so need no removal.
    for (const auto& [name, record] : known)
      names_.erase(record);
    lock.unlock();
    std::ranges::stable_sort(all.blocks, {}, &kv::stored_block::written_at);
    return all;
  }

  /// What this node has put since the purge began stays.
  result<std::uint64_t> purge(const std::function<bool(const block_space&)>& takes) {
    TOWPATH_TRY(groups, survey(never));
    std::set<object_name> others;
    for (const auto& [names, space] : groups)
      if (space && takes(*space))
        others.insert(names.begin(), names.end());
    if (others.empty())
      return std::uint64_t{0};
    std::unique_lock lock{mutex_};
    for (const auto& [record, name] : names_)
      others.erase(name);
    for (const auto& name : being_put_)
      others.erase(name);
    lock.unlock();
    // These have names that this node never gives, so writes need not wait for them.
    const std::vector<object_name> names(others.begin(), others.end());
    TOWPATH_CHECK(side_by_side(names.size(), [&](std::size_t at) { return remove(names[at]); }));
    TOWPATH_CHECK(objects_.flush());
    return std::uint64_t{names.size()};
  }

  void erase(std::span<const record_id> records) {
    const std::lock_guard lock{mutex_};
    for (const auto record : records)
      if (const auto known = names_.extract(record)) {
        to_remove_.insert(known.mapped());
        touch(known.mapped());
      }
  }

  status write(const block_space& space, block_io& io) {
    if (object_footprint(space) > max_object_bytes) {
      io.outcome = block_outcome::unfit;
      return {};
    }
    // A copy, so that the memory tier need not wait for the medium.
    const auto& [key, whole, cells] = io.checksums;
    const auto header = kv::encode_object_header({key, whole, space, {cells.begin(), cells.end()}});
    const auto size = header.size() + space.block_bytes;
    const auto body = std::make_unique_for_overwrite<std::byte[]>(size);
    auto* end = std::ranges::copy(header, body.get()).out;
    for (const auto& piece : io.pieces)
      end = std::copy_n(static_cast<const std::byte*>(piece.iov_base), piece.iov_len, end);
    if (!io.is_current()) {
      io.outcome = block_outcome::superseded;
      return {};
    }
    const object_name name{digest_of(space), key, io.block.parent, io.block.written_at};
    // Before the write, so that the size limit holds at all times.
    TOWPATH_CHECK(remove_erased());
    std::unique_lock lock{mutex_};
    const auto under_way = being_put_.insert(name);
    touch(name);
    lock.unlock();
    auto sent = attempt([&] { return objects_.put(name.to_string(), {body.get(), size}); });
    lock.lock();
    being_put_.erase(under_way);
    if (!sent) {
      // It may have arrived all the same.
      to_remove_.insert(name);
      return sent;
    }
    io.outcome = block_outcome::done;
    io.block.record = remember(name);
    return {};
  }

  status read(const block_space& space, block_io& io) {
    std::unique_lock lock{mutex_};
    const auto found = names_.find(io.block.record);
    const auto name = found != names_.end() ? std::optional{found->second} : std::nullopt;
    lock.unlock();
    byte_buffer start(kv::object_header_bytes(space));
    auto whole = io.pieces;
    whole.insert(whole.begin(), {start.data(), start.size()});
    TOWPATH_TRY(size, name ? fetch(*name, whole) : std::uint64_t{0});
    const auto header = kv::decode_object_header(start);
    io.outcome = size == 0 && !objects_.traits().shared_as.empty() ? block_outcome::gone
                                                                   : block_outcome::damaged;
    if (size == start.size() + space.block_bytes && header && header->space == space) {
      io.outcome = block_outcome::done;
      io.checksums.key = header->key;
      io.checksums.whole = header->data_checksum;
      std::ranges::copy(header->cell_checksums, io.checksums.cells.begin());
    }
    return {};
  }

  /// After a failure it also asks for an object that cannot exist, to see if the medium is back.
  status sync() {
    TOWPATH_CHECK(remove_erased());
    if (in_doubt_)
      TOWPATH_CHECK(fetch({}, {}));
    return {};
  }

private:
  /// The objects of one namespace, which is unknown if none of them has a sound header.
  struct group {
    std::vector<object_name> names;
    std::optional<block_space> space;
  };

  using record_map = std::map<object_name, record_id>;

  /// Returns the objects that have a record now.
  record_map begin_listing() {
    std::unique_lock lock{mutex_};
    touched_ = to_remove_;
    touched_->insert(being_put_.begin(), being_put_.end());
    const std::vector<std::pair<record_id, object_name>> copy(names_.begin(), names_.end());
    lock.unlock();
    record_map known;
    for (const auto& [record, name] : copy)
      known.emplace(name, record);
    return known;
  }

  /// Takes the objects that it finds out of `known`.
  void add_group(const group& found, record_map& known, kv::inventory& all) {
    for (const auto& name : found.names) {
      const auto had = known.extract(name);
      const std::lock_guard lock{mutex_};
      if (touched_ && touched_->contains(name))
        continue;
      if (found.space)
        all.blocks.push_back({name.key, name.parent, name.written_at,
                              had ? had.mapped() : remember(name),
                              static_cast<std::uint32_t>(all.spaces.size())});
      else
        to_remove_.insert(name);
    }
    if (found.space)
      all.spaces.push_back(*found.space);
  }

  /// The caller holds the mutex.
  void touch(const object_name& name) {
    if (touched_)
      touched_->insert(name);
  }

  /// One call at a time: the node sends a listing or a purge only once the last has ended.
  result<std::vector<group>> survey(time_point deadline) {
    TOWPATH_TRY(texts, objects_.names(deadline));
    std::map<std::uint64_t, std::vector<object_name>> by_space;
    for (const auto& text : texts)
      if (const auto name = object_name::parse(text))
        by_space[name->space_digest].push_back(*name);
    std::vector<group> groups;
    std::vector<std::size_t> unknown;
    for (auto& [digest, names] : by_space) {
      // A scan of a database may give a name twice, and erasing the second would remove the first.
      std::ranges::sort(names);
      names.erase(std::unique(names.begin(), names.end()), names.end());
      auto& added = groups.emplace_back(group{std::move(names)});
      if (const auto known = spaces_.find(digest); known != spaces_.end())
        added.space = known->second;
      else
        unknown.push_back(groups.size() - 1);
    }
    TOWPATH_CHECK(side_by_side(unknown.size(), [&](std::size_t at) {
      auto& [names, space] = groups[unknown[at]];
      return identify(names, space, deadline);
    }));
    spaces_.clear();
    for (const auto& [names, space] : groups)
      if (space)
        spaces_.emplace(names[0].space_digest, *space);
    return groups;
  }

  status remove(const object_name& name) {
    const auto removed = attempt([&] { return objects_.remove(name.to_string()); });
    return removed || removed.error().code == errc::not_found ? status{} : removed;
  }

  template <class Call>
  status attempt(const Call& call) {
    auto outcome = guarded(call);
    in_doubt_ = !outcome && outcome.error().code != errc::not_found;
    return outcome;
  }

  /// Reads the object's start into `pieces`, and returns how much of it arrived.
  result<std::uint64_t> fetch(const object_name& name, std::span<const iovec> pieces,
                              time_point deadline = never) {
    std::uint64_t size = 0;
    const auto receive = [&](std::uint64_t position, std::span<const std::byte> bytes) {
      size = std::max(size, position + bytes.size());
      return scatter(pieces, position, bytes);
    };
    const auto got = attempt([&] { return objects_.get(name.to_string(), {receive, deadline}); });
    if (!got && got.error().code != errc::not_found)
      return got.error();
    return size;
  }

  record_id remember(const object_name& name) {
    const record_id record{++last_record_};
    names_.emplace(record, name);
    return record;
  }

  /// Stops at the first failure, and returns it.
  status side_by_side(std::size_t count, const std::function<status(std::size_t)>& work) {
    if (count == 0)
      return {};
    const auto threads = std::min<std::size_t>(count, objects_.traits().orders_in_flight);
    return thread_pool{static_cast<unsigned>(threads)}.try_each(count, work);
  }

  /// Returns once all that was erased when it began is gone. Callers take turns, so that no removal
  /// can overtake a later `put` of the same name.
  status remove_erased() {
    const std::lock_guard turn{removing_};
    std::unique_lock lock{mutex_};
    const std::vector<object_name> names(to_remove_.begin(), to_remove_.end());
    lock.unlock();
    return side_by_side(names.size(), [&](std::size_t at) -> status {
      TOWPATH_CHECK(remove(names[at]));
      const std::lock_guard done{mutex_};
      to_remove_.erase(names[at]);
      return {};
    });
  }

  /// Reads the namespace from the first of its objects that has a sound header.
  status identify(const std::vector<object_name>& names, std::optional<block_space>& space,
                  time_point deadline) {
    for (const auto& name : names) {
      byte_buffer start(kv::max_object_header_bytes());
      const iovec room{start.data(), start.size()};
      TOWPATH_CHECK(fetch(name, {&room, 1}, deadline));
      if (auto header = kv::decode_object_header(start);
          header && digest_of(header->space) == name.space_digest) {
        space = std::move(header->space);
        break;
      }
    }
    return {};
  }

  object_medium& objects_;
  /// Whether the last call of the medium failed.
  std::atomic<bool> in_doubt_{false};
  /// Taken before `mutex_`.
  std::mutex removing_;
  std::mutex mutex_;
  std::unordered_map<record_id, object_name> names_;
  std::uint64_t last_record_ = 0;
  std::set<object_name> to_remove_;
  std::multiset<object_name> being_put_;
  /// During a listing: the objects that the node puts or removes, of which that says nothing sure.
  std::optional<std::set<object_name>> touched_;
  /// By digest, what the last survey found, so that the next reads no header again.
  std::map<std::uint64_t, block_space> spaces_;
};

object_medium::object_medium() : catalog_(std::make_unique<catalog>(*this)) {}

object_medium::~object_medium() = default;

medium_traits object_medium::traits() const {
  return {.footprint = object_footprint, .orders_in_flight = 4, .erasures_per_order = 64};
}

result<kv::inventory> object_medium::list(time_point deadline) {
  return catalog_->list(deadline);
}

status object_medium::write(const block_space& space, std::span<block_io> blocks) {
  for (auto& each : blocks)
    TOWPATH_CHECK(catalog_->write(space, each));
  return {};
}

status object_medium::read(const block_space& space, std::span<block_io> blocks) {
  for (auto& each : blocks)
    TOWPATH_CHECK(catalog_->read(space, each));
  return {};
}

result<std::uint64_t> object_medium::purge(const std::function<bool(const block_space&)>& takes) {
  return catalog_->purge(takes);
}

void object_medium::erase(std::span<const record_id> records) {
  catalog_->erase(records);
}

status object_medium::sync(bool through_device_cache) {
  TOWPATH_CHECK(catalog_->sync());
  return through_device_cache ? flush() : status{};
}

} // namespace towpath
