#include <towpath/kv/client/node_requests.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/kv/key_contents.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

std::vector<block_key> keys_left(const node_operation& work) {
  const auto rest = std::span{work.keys.internals().blocks}.first(work.end()).subspan(work.offset);
  return {rest.begin(), rest.end()};
}

std::uint32_t milliseconds_left(const node_operation& work, time_point now) {
  return static_cast<std::uint32_t>(std::clamp<std::int64_t>(
      std::chrono::ceil<std::chrono::milliseconds>(work.deadline - now).count(), 0, UINT32_MAX));
}

std::uint8_t flag(bool value) {
  return value ? 1 : 0;
}

block_request blocks_left(const node_operation& work, const block_geometry& geometry,
                          time_point now) {
  const auto& keys = work.keys.internals();
  block_request blocks{.keys = keys_left(work),
                       .chained = flag(keys.chained),
                       .space = space_of(work.keys, geometry),
                       .part = geometry.part(work.direction()),
                       .timeout_ms = milliseconds_left(work, now),
                       .request_id = work.share.request_id};
  if (keys.chained && work.offset != 0)
    blocks.parent.push_back(keys.blocks[work.offset - 1]);
  else if (keys.parent)
    blocks.parent.push_back(*keys.parent);
  return blocks;
}

struct reply_check {
  const node_operation& work;
  const block_geometry& geometry;
  std::size_t asked = work.end() - work.offset;

  bool operator()(const lookup_reply& answer) const { return answer.blocks <= asked; }
  bool operator()(const probe_reply& answer) const { return answer.states.size() == asked; }
  bool operator()(const places_reply& answer) const { return answer.states.size() == asked; }
  bool operator()(const watch_reply& answer) const {
    return answer.states.size() == answer.tags.size();
  }
  bool operator()(const remove_reply& answer) const { return answer.blocks <= asked; }

  bool operator()(const pin_reply& answer) const {
    const auto& in_files = answer.files.blocks;
    return std::max({answer.blocks, answer.onward, answer.promised}) <= asked &&
           (in_files.empty() ? answer.locations.locations.size() == answer.blocks
                             : work.reads_files && in_files.size() == answer.blocks) &&
           answer.checksums.size() == answer.blocks * geometry.part(work.direction()).size();
  }

  bool operator()(const allocate_reply& answer) const {
    return std::max({answer.blocks, answer.refused, answer.onward}) <= asked &&
           answer.locations.locations.size() == answer.blocks &&
           answer.leased.size() == answer.blocks &&
           std::ranges::all_of(answer.leased, [this](std::uint32_t at) { return at < asked; });
  }

  bool operator()(const commit_reply& answer) const {
    return std::max(answer.blocks, answer.refused) <= asked;
  }

  bool operator()(const place_reply& answer) const {
    return std::max(answer.blocks, answer.onward) <= asked;
  }

  bool operator()(const locate_reply& answer) const {
    return answer.addresses.size() == answer.holders.size() &&
           std::ranges::all_of(answer.runs, [&](const holder_run& run) {
             return run.holder < answer.holders.size() && run.first < run.end && run.end <= asked;
           });
  }

  template <class Reply>
  bool operator()(const Reply&) const {
    static_assert(std::is_empty_v<Reply>, "a reply with fields needs a check");
    return true;
  }
};

} // namespace

block_space space_of(const kv_keys& keys, const block_geometry& geometry) {
  const auto& own = keys.internals();
  return {own.model, own.revision, own.tenant, geometry.block_bytes(), geometry.cells()};
}

request make_request(wire_verb verb, const node_operation& work, const block_geometry& geometry,
                     time_point now) {
  const auto& share = work.share;
  switch (verb) {
  case wire_verb::lookup:
    return lookup_request{keys_left(work), flag(work.keys.internals().chained), share.request_id,
                          space_of(work.keys, geometry)};
  case wire_verb::probe:
    return probe_request{keys_left(work), share.request_id};
  case wire_verb::remove:
    return remove_request{keys_left(work), share.request_id};
  case wire_verb::pin:
    // Layer by layer, nothing is ready until all blocks have been read, so that takes no early
    // answer.
    return pin_request{blocks_left(work, geometry, now),
                       work.round,
                       work.from_tier,
                       flag(work.verb == kv_verb::load && !work.on_layer),
                       flag(work.reads_files),
                       geometry.rank().rank == 0 && geometry.stage() == 0 ? locate_purpose::load
                                                                          : locate_purpose::other};
  case wire_verb::allocate:
    return allocate_request{
        blocks_left(work, geometry, now), work.round, work.purges,
        static_cast<std::uint32_t>(share.cached - std::min(share.cached, work.offset)),
        work.to_tier};
  case wire_verb::place:
    return place_request{blocks_left(work, geometry, now), work.from_tier, work.to_tier};
  case wire_verb::flush:
    return flush_request{share.request_id};
  case wire_verb::join:
    return join_request{work.group, geometry.rank(), space_of(work.keys, geometry),
                        milliseconds_left(work, now), share.request_id};
  case wire_verb::acknowledge:
    return acknowledge_request{work.group, geometry.rank(), milliseconds_left(work, now),
                               share.request_id};
  case wire_verb::locate:
    return locate_request{keys_left(work), share.locate.value_or(locate_purpose::survey),
                          milliseconds_left(work, now), share.request_id,
                          space_of(work.keys, geometry)};
  case wire_verb::watch:
    return watch_request{work.cursor};
  case wire_verb::find_places:
    return places_request{keys_left(work)};
  default:
    return heartbeat_notice{};
  }
}

status check_reply(const reply& answer, const node_operation& work,
                   const block_geometry& geometry) {
  if (!std::visit(reply_check{work, geometry}, answer))
    return fail(errc::protocol, "the node's reply does not fit the request");
  return {};
}

} // namespace towpath::kv
