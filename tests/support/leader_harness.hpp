#pragma once

#include "../../simulator/memory_file.hpp"

#include <support/checks.hpp>

#include <towpath/kv/leader/leader_state.hpp>
#include <towpath/kv/tiers/carry_out.hpp>
#include <towpath/kv/tiers/disk/disk_medium.hpp>
#include <towpath/kv/tiers/memory/memory_store.hpp>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace towpath::test {

using ids = std::vector<std::uint32_t>;

inline constexpr channel_id ann{1};
inline constexpr channel_id bob{2};
inline constexpr std::uint64_t block = 64;

inline ids range_of(std::uint32_t first, std::size_t count) {
  ids all(count);
  std::iota(all.begin(), all.end(), first);
  return all;
}

inline block_key key_of(std::uint32_t id) {
  block_key key;
  // Few distinct tags, so that the key table has to probe.
  key.bytes[0] = static_cast<std::uint8_t>(id * 7);
  const auto mixed = id * 0x9e3779b1U;
  std::memcpy(&key.bytes[4], &mixed, sizeof mixed);
  std::memcpy(&key.bytes[8], &id, sizeof id);
  return key;
}

template <class Request>
Request ask(const ids& blocks, std::uint64_t bytes = block) {
  Request made;
  for (const auto id : blocks)
    made.keys.push_back(key_of(id));
  if constexpr (requires { made.chained; })
    made.chained = 1;
  if constexpr (requires { made.space; })
    made.space = {"m", "r", "t", bytes, 1};
  if constexpr (std::is_base_of_v<kv::block_request, Request>) {
    made.part = {0};
    made.timeout_ms = 10'000;
  }
  return made;
}

/// A request that has been sent, and the id of the lease that it may get.
template <class Request>
struct sent {
  lease_id id;
};

template <class Request>
Request as_tenant(const std::string& tenant, const ids& blocks) {
  auto made = ask<Request>(blocks);
  made.space.tenant = tenant;
  return made;
}

struct node_options {
  tier_quotas quotas;
  bool learns = false;
  std::size_t slice = kv::blocks_per_slice;
};

/// The leader and its tiers with no actors between them. It audits after every frame.
class node {
public:
  explicit node(std::uint64_t capacity, std::uint64_t write_limit = UINT64_MAX, duration ttl = {},
                const node_options& options = {})
      : state(
            {"memory",
             capacity,
             write_limit,
             3s,
             [this] { return wall_time{1234ms + clock_error + (now_ - time_point{}) / 1ms * 1ms}; },
             ttl,
             {},
             {},
             {"shm"},
             options.quotas,
             options.slice},
            options.learns ? kv::make_learned_policy() : kv::make_lru_policy()),
        memory_(must(arena::create(capacity, kv::block_id_limit(capacity), {}))), tier_(memory_) {
    state.on_opened(ann);
    state.on_opened(bob);
  }

  /// A disk in `file`, with room for about `blocks`.
  void add_disk(std::uint64_t blocks, duration max_wait = 500ms, bool only_reused = false,
                tier_quotas quotas = {}) {
    const auto size = (blocks + blocks / 16 + 5) * page_size;
    std::vector<std::unique_ptr<kv::disk::block_file>> files;
    files.push_back(std::make_unique<kv::disk::block_file>(
        std::make_unique<simulator::memory_file>(
            file, [this](auto, auto& each) { each.failure = disk_failure; }),
        size));
    disk_ = kv::disk::make_disk_medium(std::move(files));
    auto found = disk_->list(never);
    state.add_tier({disk_->traits(), size, disk_->capacity(), std::move(found), max_wait,
                    only_reused, std::move(quotas)},
                   kv::make_lru_policy());
  }

  tier_stats disk() const { return state.stats().tiers.at(1); }
  time_point now() const { return now_; }

  template <class Request>
  sent<Request> send(channel_id client, const Request& message) {
    const auto kind = is_notice(Request::verb) ? frame_kind::notice : frame_kind::request;
    must(state.on_frame(client, {kind, ++calls_, kv::encode(message)}, now_));
    collect();
    return {lease_id{calls_}};
  }

  /// Nothing while the request waits. It must not have failed.
  template <class Request>
  std::optional<typename Request::reply_type> answer(sent<Request> call) {
    collect();
    if (!replies_.contains(call.id))
      return std::nullopt;
    return std::get<typename Request::reply_type>(must(outcome(call)));
  }

  /// The request must have been answered.
  template <class Request>
  result<kv::reply> outcome(sent<Request> call) {
    collect();
    return kv::decode_reply(Request::verb, replies_.at(call.id));
  }

  template <class Request>
  typename Request::reply_type call(const Request& message, channel_id client = ann) {
    return answer(send(client, message)).value();
  }

  kv::commit_request commit_of(sent<kv::allocate_request> lease) {
    return {lease.id, std::vector<std::uint64_t>(answer(lease).value().blocks)};
  }

  kv::commit_reply commit(sent<kv::allocate_request> lease, channel_id client = ann) {
    return call(commit_of(lease), client);
  }

  void release(sent<kv::pin_request> lease, channel_id client = ann) {
    send(client, kv::release_notice{lease.id});
  }

  std::uint32_t store(const kv::allocate_request& message, channel_id client = ann) {
    const auto lease = send(client, message);
    return answer(lease).value().blocks == 0 ? 0 : commit(lease, client).blocks;
  }
  std::uint32_t store(const ids& blocks, std::uint64_t bytes = block) {
    return store(ask<kv::allocate_request>(blocks, bytes));
  }
  std::uint32_t load(const ids& blocks) {
    const auto pin = send(ann, ask<kv::pin_request>(blocks));
    release(pin);
    return answer(pin).value().blocks;
  }
  std::uint32_t lookup(const ids& blocks) { return call(ask<kv::lookup_request>(blocks)).blocks; }

  void pass(duration time) {
    collect();
    for (const auto end = now_ + time; now_ < end; collect()) {
      now_ = std::clamp(state.next_wakeup(), now_, end);
      state.advance(now_);
      state.do_slices([this] { return now_; });
    }
  }

  std::shared_ptr<simulator::file_contents> file = std::make_shared<simulator::file_contents>();
  bool disk_hangs = false;
  int disk_failure = 0;
  std::chrono::milliseconds clock_error{};
  kv::leader_state state;

private:
  void collect() {
    for (deliver(); !disk_hangs && !orders_.empty(); deliver()) {
      const auto [number, order] = std::move(orders_.front());
      orders_.pop_front();
      state.on_report(0, number, carry_out(*disk_, order, *memory_), now_);
    }
  }

  void deliver() {
    for (auto& each : state.take_outgoing()) {
      if (each.is_for_leader) {
        tier_.apply(each.order.value());
        continue;
      }
      if (each.order)
        each.set_locations(tier_.apply(*each.order));
      if (each.storage) {
        disk_->erase(each.storage->erase);
        orders_.emplace_back(each.call, std::move(*each.storage));
        continue;
      }
      BOOST_REQUIRE(replies_.emplace(lease_id{each.call}, kv::encode_reply(each.content)).second);
    }
    must(state.audit());
  }

  std::shared_ptr<arena> memory_;
  kv::memory_store tier_;
  std::shared_ptr<medium> disk_;
  std::deque<std::pair<std::uint64_t, kv::storage_order>> orders_;
  time_point now_;
  std::uint64_t calls_ = 0;
  std::map<lease_id, byte_buffer> replies_;
};

} // namespace towpath::test
