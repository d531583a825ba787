#include <towpath/kv/tiers/s3/s3_tier.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/thread_pool.hpp>
#include <towpath/kv/tiers/s3/s3_client.hpp>
#include <towpath/kv/tiers/s3/s3_format.hpp>

#include <pugixml.hpp>

#include <algorithm>
#include <set>
#include <unordered_map>

namespace towpath::kv::s3 {
namespace {

constexpr unsigned parallel_requests = 16;
constexpr std::size_t max_listing_bytes = 16 * mib;

// The limit of one PUT.
constexpr std::uint64_t max_object_bytes = 5 * gib;

// So that the size also bounds the index.
constexpr std::uint64_t min_footprint = 4 * kib;

std::uint64_t s3_footprint(const block_space& space) {
  return std::max(header_bytes(space) + space.block_bytes, min_footprint);
}

/// Keeps at most `limit` bytes of a reply in `into`.
auto collect(byte_buffer& into, std::size_t limit) {
  return [&into, limit](std::uint64_t position, std::span<const std::byte> bytes) {
    into.resize(position);
    const auto taken = bytes.first(std::min(bytes.size(), limit - position));
    into.insert(into.end(), taken.begin(), taken.end());
    return taken.size() == bytes.size();
  };
}

/// Copies `bytes` to their `position` in the pieces. False if they do not fit.
bool scatter(std::span<const iovec> pieces, std::uint64_t position,
             std::span<const std::byte> bytes) {
  for (const auto& piece : pieces) {
    const auto skipped = std::min(position, piece.iov_len);
    const auto size = std::min(bytes.size(), piece.iov_len - skipped);
    std::ranges::copy(bytes.first(size), static_cast<std::byte*>(piece.iov_base) + skipped);
    bytes = bytes.subspan(size);
    position -= skipped;
  }
  return bytes.empty();
}

/// One object a block, and one block an order.
class s3_medium final : public medium {
public:
  s3_medium(std::unique_ptr<s3_client> client, const std::string& prefix, std::uint64_t size)
      : client_(std::move(client)), folder_(prefix + std::string{format_folder}), size_(size) {}

  medium_traits traits() const override {
    return {.name = "s3",
            .footprint = s3_footprint,
            .orders_in_flight = parallel_requests,
            .erasures_per_order = 16 * parallel_requests};
  }

  std::uint64_t capacity() const override { return size_; }
  void interrupt() override { client_->interrupt(); }

  result<inventory> list(time_point deadline) override {
    TOWPATH_TRY(names, list_names(deadline));
    std::map<std::uint64_t, std::vector<object_name>> by_space;
    for (const auto& name : names)
      by_space[name.space_digest].push_back(name);
    std::vector<std::vector<object_name>> groups;
    groups.reserve(by_space.size());
    for (auto& [digest, group] : by_space)
      groups.push_back(std::move(group));
    std::vector<std::optional<block_space>> spaces(groups.size());
    TOWPATH_CHECK(side_by_side(
        groups.size(), [&](std::size_t at) { return identify(groups[at], spaces[at], deadline); }));

    inventory all;
    const std::lock_guard lock{mutex_};
    for (std::size_t at = 0; at < groups.size(); ++at) {
      if (!spaces[at]) {
        doomed_.insert(groups[at].begin(), groups[at].end());
        continue;
      }
      for (const auto& name : groups[at])
        all.blocks.push_back({name.key, name.parent, name.written_at, remember(name),
                              static_cast<std::uint32_t>(all.spaces.size())});
      all.spaces.push_back(*spaces[at]);
    }
    std::ranges::stable_sort(all.blocks, {}, &stored_block::written_at);
    return all;
  }

  void erase(std::span<const record_id> records) override {
    const std::lock_guard lock{mutex_};
    for (const auto record : records)
      doomed_.insert(names_.extract(record).mapped());
  }

  status write(const storage_order& order, const arena& memory, storage_report& report) override {
    const auto& [key, parent, written_at, unused_record, unused_space] = order.blocks[0];
    if (s3_footprint(order.space) > max_object_bytes) {
      report.blocks[0] = block_outcome::unfit;
      return {};
    }
    // A copy, so that the memory tier need not wait for the network.
    const auto start = header_bytes(order.space);
    const auto size = start + order.space.block_bytes;
    const auto body = std::make_unique_for_overwrite<std::byte[]>(size);
    auto* end = body.get() + start;
    const auto pieces = pieces_of(order, memory);
    for (const auto& piece : pieces[0])
      end = std::copy_n(static_cast<const std::byte*>(piece.iov_base), piece.iov_len, end);
    if (!is_current(order.memory.locations[0], memory)) {
      report.blocks[0] = block_outcome::superseded;
      return {};
    }
    std::ranges::copy(
        encode_header({key, checksum_of({body.get() + start, end}), order.space, order.checksums}),
        body.get());
    const object_name name{digest_of(order.space), key, parent, written_at};
    // Before the write, so that the size limit holds at all times.
    TOWPATH_CHECK(delete_doomed());
    auto sent = send({"PUT", folder_ + name.to_string(), {}, {body.get(), size}});
    const std::lock_guard lock{mutex_};
    if (!sent) {
      // It may have arrived all the same.
      doomed_.insert(name);
      return sent;
    }
    report.blocks[0] = block_outcome::done;
    report.records[0] = remember(name);
    return {};
  }

  status read(const storage_order& order, const arena& memory, storage_report& report) override {
    std::unique_lock lock{mutex_};
    const auto found = names_.find(order.blocks[0].record);
    const auto key = found != names_.end() ? folder_ + found->second.to_string() : "";
    lock.unlock();
    const auto data = pieces_of(order, memory)[0];
    byte_buffer start(header_bytes(order.space));
    auto whole = data;
    whole.insert(whole.begin(), {start.data(), start.size()});
    std::uint64_t size = 0;
    const auto receive = [&](std::uint64_t position, std::span<const std::byte> bytes) {
      size = position + bytes.size();
      return scatter(whole, position, bytes);
    };
    if (auto got = key.empty() ? status{} : send({.key = key, .receive = receive});
        !got && got.error().code != errc::not_found)
      return got;
    const auto header = decode_header(start);
    const bool sound = size == start.size() + order.space.block_bytes && header &&
                       header->key == order.blocks[0].key && header->space == order.space &&
                       header->data_checksum == checksum_of_pieces(data);
    report.blocks[0] = sound ? block_outcome::done : block_outcome::damaged;
    if (sound)
      report.checksums = header->cell_checksums;
    return {};
  }

  /// An object is durable once its PUT has been answered, so only the deletions are left.
  status sync(bool) override {
    TOWPATH_CHECK(delete_doomed());
    if (!in_doubt_)
      return {};
    return send({.query = {{"list-type", "2"}, {"max-keys", "1"}, {"prefix", folder_}}});
  }

private:
  status send(const s3_request& request) {
    auto outcome = client_->send(request);
    in_doubt_ = !outcome && outcome.error().code != errc::not_found;
    return outcome;
  }

  record_id remember(const object_name& name) {
    const record_id record{++last_record_};
    names_.emplace(record, name);
    return record;
  }

  /// Stops at the first failure, and returns it.
  static status side_by_side(std::size_t count, const std::function<status(std::size_t)>& work) {
    return thread_pool{static_cast<unsigned>(std::min<std::size_t>(count, parallel_requests))}
        .try_each(count, work);
  }

  /// Returns once all that was doomed when it began is gone. Callers take turns, so that no DELETE
  /// can overtake a later PUT of the same name.
  status delete_doomed() {
    const std::lock_guard turn{deleting_};
    std::unique_lock lock{mutex_};
    const std::vector<object_name> names(doomed_.begin(), doomed_.end());
    lock.unlock();
    return side_by_side(names.size(), [&](std::size_t at) -> status {
      if (auto sent = send({"DELETE", folder_ + names[at].to_string()});
          !sent && sent.error().code != errc::not_found)
        return sent;
      const std::lock_guard done{mutex_};
      doomed_.erase(names[at]);
      return {};
    });
  }

  /// Objects with other names are not ours, and are left alone.
  result<std::vector<object_name>> list_names(time_point deadline) {
    std::vector<object_name> names;
    s3_request request{.query = {{"list-type", "2"}, {"prefix", folder_}}, .deadline = deadline};
    for (;;) {
      byte_buffer text;
      request.receive = collect(text, max_listing_bytes);
      TOWPATH_CHECK(send(request));
      pugi::xml_document reply;
      const bool parsed = reply.load_buffer(text.data(), text.size());
      const auto page = reply.child("ListBucketResult");
      const bool more = page.child("IsTruncated").text().as_bool();
      const std::string next = page.child_value("NextContinuationToken");
      if (!parsed || !page || (more && next == request.query["continuation-token"]))
        return fail(errc::protocol, "the server's listing is not that of an S3 bucket");
      for (const auto object : page.children("Contents"))
        if (const std::string_view key = object.child_value("Key"); key.starts_with(folder_))
          if (const auto name = object_name::parse(key.substr(folder_.size())))
            names.push_back(*name);
      if (!more)
        return names;
      request.query["continuation-token"] = next;
    }
  }

  /// Reads the namespace from the first of its objects that has a sound header.
  status identify(const std::vector<object_name>& group, std::optional<block_space>& space,
                  time_point deadline) {
    for (const auto& name : group) {
      byte_buffer start;
      if (auto got = send({.key = folder_ + name.to_string(),
                           .receive = collect(start, max_header_bytes()),
                           .deadline = deadline});
          !got && got.error().code != errc::not_found)
        return got;
      if (auto header = decode_header(start);
          header && digest_of(header->space) == name.space_digest) {
        space = std::move(header->space);
        break;
      }
    }
    return {};
  }

  std::unique_ptr<s3_client> client_;
  std::string folder_;
  std::uint64_t size_;
  /// Whether the last request failed, so that `sync` must find out if the server is back.
  std::atomic<bool> in_doubt_{false};
  /// Taken before `mutex_`.
  std::mutex deleting_;
  std::mutex mutex_;
  std::unordered_map<record_id, object_name> names_;
  std::uint64_t last_record_ = 0;
  std::set<object_name> doomed_;
};

} // namespace

result<std::shared_ptr<medium>> open_s3(const s3_settings& settings) {
  TOWPATH_TRY(where, find_target(settings));
  TOWPATH_TRY(client, s3_client::create(where));
  return std::shared_ptr<medium>{
      std::make_shared<s3_medium>(std::move(client), where.prefix, settings.size)};
}

backend s3_backend() {
  return slow_tier_backend(
      "s3", 10, [](const medium_settings& settings) { return open_s3(settings.s3); },
      s3_client::unavailable);
}

} // namespace towpath::kv::s3
