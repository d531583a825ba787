#include <towpath/kv/protocol.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/kv/limits.hpp>

#include <algorithm>
#include <array>
#include <numeric>

namespace towpath::kv {

std::string_view to_string(wire_verb verb) {
  constexpr std::array<std::string_view, 13> names{
      "lookup", "probe", "remove",      "pin",    "allocate", "commit",     "place",
      "flush",  "join",  "acknowledge", "locate", "watch",    "find_places"};
  const auto at = static_cast<std::size_t>(verb) - 1;
  return at < names.size() ? names[at] : "notice";
}

bool has_valid_names(const block_space& space) {
  return std::max({space.model.size(), space.revision.size(), space.tenant.size()}) <=
         max_name_bytes;
}

bool is_valid(const block_space& space) {
  return space.block_bytes != 0 && space.block_bytes <= max_block_bytes && space.cells != 0 &&
         space.cells <= max_cells && has_valid_names(space);
}

bool matches(const purge_filter& filter, const block_space& space) {
  return filter.tenant.value_or(space.tenant) == space.tenant &&
         (!filter.model || *filter.model == space.model ||
          *filter.model == space.model + '@' + space.revision);
}

bool matches(std::span<const purge_record> purges, const block_space& space, wall_time written_at) {
  return std::ranges::any_of(purges, [&](const purge_record& each) {
    return written_at <= each.made_at && matches(each.filter, space);
  });
}

std::span<const std::uint32_t> all_cells(const block_space& space) {
  static const auto numbers = [] {
    std::array<std::uint32_t, max_cells> all{};
    std::iota(all.begin(), all.end(), 0U);
    return all;
  }();
  return std::span{numbers}.first(space.cells);
}

wire_verb verb_of(const request& message) {
  return std::visit([]<class Request>(const Request&) { return Request::verb; }, message);
}

kv_source source_in(std::span<const block_state> states, std::size_t at) {
  const auto state = at < states.size() ? states[at] : block_state::absent;
  return state == block_state::whole     ? kv_source::memory
         : state == block_state::on_disk ? kv_source::disk
         : state == block_state::in_s3   ? kv_source::s3
                                         : kv_source::unknown;
}

status check_call_size(std::size_t blocks, std::size_t cells_per_block) {
  const auto most =
      std::min(max_blocks_per_call, max_cells_per_call / std::max<std::size_t>(cells_per_block, 1));
  if (blocks > most)
    return fail(errc::invalid_argument, "the request has {} blocks; the limit for this model is {}",
                blocks, most);
  return {};
}

} // namespace towpath::kv
