#include <towpath/kv/leader/placement/placement_protocol.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/version.hpp>
#include <towpath/kv/limits.hpp>

#include <numeric>

namespace towpath::kv::peers {
namespace {

template <class Visitor, class Message>
void visit_fields(Visitor& visit, Message& m) {
  using type = std::remove_const_t<Message>;
  if constexpr (wire_scalar<type>)
    visit(m);
  else if constexpr (std::is_same_v<type, offer>)
    visit(m.number, m.why, m.bar_ms, m.space.model, m.space.revision, m.space.tenant,
          m.space.block_bytes, m.space.cells, m.keys, m.parents, m.idle_ms, m.checksums,
          m.locations.owner, m.locations.locations, m.locations.extents);
  else if constexpr (std::is_same_v<type, confirm>)
    visit(m.number, m.ages_ms);
  else if constexpr (std::is_same_v<type, kept>)
    visit(m.number, m.blocks, m.problem);
  else if constexpr (std::is_same_v<type, drop>)
    visit(m.was_removed, m.keys);
  else
    visit(m.reason, m.keys);
}

template <class Message>
bool is_sound(const Message& content) {
  if constexpr (requires { content.keys; })
    return content.keys.size() <= max_blocks_per_call;
  return true;
}

bool is_sound(const offer& content) {
  const auto count = content.keys.size();
  const auto& places = content.locations.locations;
  const auto extents =
      std::transform_reduce(places.begin(), places.end(), std::uint64_t{0}, std::plus{},
                            [](const location& each) { return std::uint64_t{each.extents}; });
  return content.why <= motive::drain && is_valid(content.space) &&
         check_call_size(count, content.space.cells) && content.parents.size() == count &&
         content.idle_ms.size() == count && places.size() == count &&
         content.checksums.size() == count * content.space.cells &&
         extents == content.locations.extents.size();
}

template <std::size_t... Numbers>
std::optional<message> blank(std::size_t number, std::index_sequence<Numbers...>) {
  std::optional<message> made;
  ((number == Numbers ? void(made.emplace(std::in_place_index<Numbers>)) : void()), ...);
  return made;
}

} // namespace

byte_buffer encode(const message& content) {
  wire_writer write;
  write(placement_version, static_cast<std::uint8_t>(content.index()));
  std::visit([&write](const auto& typed) { visit_fields(write, typed); }, content);
  return write.take();
}

result<message> decode_message(std::span<const std::byte> bytes) {
  wire_reader read{bytes};
  TOWPATH_CHECK(read_version("placement", read, placement_version));
  std::uint8_t number = 0;
  read(number);
  auto content = blank(number, std::make_index_sequence<std::variant_size_v<message>>{});
  const auto fill = [&read](auto& typed) {
    visit_fields(read, typed);
    return read.complete() && is_sound(std::as_const(typed));
  };
  if (!content || !std::visit(fill, *content))
    return fail(errc::protocol, "a placement message of {} bytes is malformed", bytes.size());
  return {std::move(*content)};
}

} // namespace towpath::kv::peers
