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
};

byte_buffer encode(const directory_message& message);
result<directory_message> decode_directory_message(std::span<const std::byte> bytes);

} // namespace towpath::kv
