#pragma once

#include <towpath/kv/protocol.hpp>

// What two nodes' leaders say to each other. docs/formats.md describes it.
namespace towpath::kv {

enum class directory_verb : std::uint8_t {
  /// The sender has got, or lost, keys of the receiver's shard.
  announce = 1,
  /// Who holds these `tags` of the receiver's shard? Which of these `keys` does it hold itself?
  find = 2,
  /// One for each of those two, in their order.
  answer = 3,
  /// A client has asked the sender for these `keys`.
  share = 4,
};

/// A key's first eight bytes. The holder checks the rest.
std::uint64_t tag_of(const block_key& key);

struct sighting {
  incarnation holder{};
  /// Among the keys or tags that were asked for.
  std::uint64_t position = 0;
};

/// A sighting with one of the seven highest numbers as its holder says why nobody may have the key.
/// The first release takes it for a holder that is no member.
constexpr incarnation as_holder(miss_reason why) {
  return incarnation{~static_cast<std::uint64_t>(why)};
}

/// `never_seen` for a real holder.
constexpr miss_reason reason_in(const sighting& seen) {
  return miss_reason_from(~static_cast<std::uint64_t>(seen.holder));
}

struct directory_message {
  directory_verb verb = directory_verb::announce;
  /// Chosen for a `find`, and repeated in its answer.
  std::uint64_t number = 0;
  /// Stands for the members that the sender knows. In an announcement, zero says that more follow.
  /// In an answer, it says that some member has yet to fill the shard.
  std::uint64_t view = 0;
  locate_purpose purpose{};
  std::string request_id;
  std::vector<std::uint64_t> tags;
  std::vector<std::uint64_t> lost_tags;
  std::vector<block_key> keys;
  std::vector<sighting> sightings;

  /// In an announcement, the place of the `purpose` says why the `lost_tags` were lost.
  miss_reason loss() const { return miss_reason_from(static_cast<std::uint8_t>(purpose)); }
  void set_loss(miss_reason why) { purpose = static_cast<locate_purpose>(why); }
};

byte_buffer encode(const directory_message& message);
result<directory_message> decode_directory_message(std::span<const std::byte> bytes);

} // namespace towpath::kv
