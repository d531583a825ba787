// The bytes here were written by the encoder of the release that brought each message, and never
// change.

#include <support/checks.hpp>

#include <towpath/kv/leader/placement/placement_protocol.hpp>
#include <towpath/kv/limits.hpp>
#include <towpath/kv/protocol.hpp>

#include <sstream>

namespace towpath::test {
namespace {

using namespace kv;

/// Reads words of hex digits. A number in brackets stands for that many zero bytes.
byte_buffer bytes_of(const std::string& text) {
  byte_buffer bytes;
  std::istringstream words{text};
  for (std::string word; words >> word;)
    if (word[0] == '(')
      bytes.resize(bytes.size() + std::stoul(word.substr(1)));
    else
      for (std::size_t at = 0; at < word.size(); at += 2)
        bytes.push_back(static_cast<std::byte>(std::stoul(word.substr(at, 2), nullptr, 16)));
  return bytes;
}

void check_request(const request& message, const std::string& text) {
  const auto released = bytes_of(text);
  BOOST_CHECK_MESSAGE(encode(message) == released, "writing " << text);
  BOOST_CHECK_MESSAGE(encode(must(decode_request(released))) == released, "reading " << text);
}

void check_reply(wire_verb asked, const reply& message, const std::string& text) {
  const auto released = bytes_of(text);
  const auto decoded = must(decode_reply(asked, released));
  BOOST_CHECK_MESSAGE(encode_reply(message) == released, "writing " << text);
  BOOST_CHECK_MESSAGE(decoded.index() == message.index() && encode_reply(decoded) == released,
                      "reading " << text);
}

struct samples {
  std::vector<block_key> keys{block_key{{0xa1}}};
  block_space space{"m", "r", "t", 64, 4};
  block_request blocks{keys, {block_key{{0xb2}}}, 1, space, {1, 3}, 5, "i"};
  location_list places{incarnation{7}, {{8, 9, 1}}, {{10, 11, 12}}};
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(protocol_test, samples)

BOOST_AUTO_TEST_CASE(every_request_has_the_released_bytes) {
  check_request(lookup_request{keys, 1, "i"}, "01000101 (40) 01 (3) a1 (69) 01 (8) 01 (3) 6900");
  check_request(probe_request{keys, "i"}, "010002 (41) 01 (3) a1 (69) 01 (8) 01 (3) 6900");
  check_request(remove_request{keys, "i"}, "010003 (41) 01 (3) a1 (69) 01 (8) 01 (3) 6900");
  check_request(pin_request{blocks, call_round::onward, "f", 1, 2},
                "0100040105 (11) 01 (3) 6d01 (3) 7201 (3) 7440 (7) 04 (3) 02 (3) 01 (3) 03 (3) 01 "
                "(3) a1 (31) 01 (3) b2 (39) 02 (8) 0101 (3) 66 (12) 01 (8) 01 (3) 6902");
  check_request(allocate_request{blocks, call_round::again, 6, 7, "d"},
                "0100050105 (11) 01 (3) 6d01 (3) 7201 (3) 7440 (7) 04 (3) 02 (3) 01 (3) 03 (3) 01 "
                "(3) a1 (31) 01 (3) b2 (39) 0106 (12) 01 (3) 64 (8) 01 (4) 07 (3) 01 (3) 6900");
  check_request(commit_request{lease_id{8}, {9}}, "010006 (5) 08 (43) 01 (3) 09 (37) 01 (13)");
  check_request(place_request{blocks, "f", "d"},
                "0100070105 (11) 01 (3) 6d01 (3) 7201 (3) 7440 (7) 04 (3) 02 (3) 01 (3) 03 (3) 01 "
                "(3) a1 (31) 01 (3) b2 (49) 01 (3) 6601 (3) 64 (8) 01 (8) 01 (3) 6900");
  check_request(flush_request{"i"}, "010008 (83) 01 (8) 01 (3) 6900");
  check_request(join_request{"g", {1, 2}, space, 5, "i"},
                "0100090005 (11) 01 (3) 6d01 (3) 7201 (3) 7440 (7) 04 (41) 01 (3) 6701 (3) 02 (8) "
                "01 (3) 6900");
  check_request(acknowledge_request{"g", {1, 2}, 5, "i"},
                "01000a0005 (73) 01 (3) 6701 (3) 02 (8) 01 (3) 6900");
  check_request(locate_request{keys, locate_purpose::load, 5, "i"},
                "01000b0005 (39) 01 (3) a1 (69) 01 (3) 02 (4) 01 (3) 6900");
  check_request(release_notice{lease_id{8}}, "010020 (5) 08 (77) 01 (13)");
  check_request(damage_notice{lease_id{8}, 3}, "010021 (5) 08 (47) 03 (29) 01 (13)");
  check_request(heartbeat_notice{}, "010022 (83) 01 (13)");
}

BOOST_AUTO_TEST_CASE(every_reply_has_the_released_bytes) {
  check_reply(wire_verb::lookup, lookup_reply{1, {block_state::whole}},
              "01 (7) 01 (24) 01 (3) 02 (52)");
  check_reply(wire_verb::probe, probe_reply{{block_state::being_stored}}, "01 (32) 01 (3) 01 (52)");
  check_reply(wire_verb::remove, remove_reply{1}, "01 (7) 01 (80)");
  check_reply(
      wire_verb::pin, pin_reply{1, 2, 3, {4}, places, {{"p"}, {{0, 1}}, {{5, 6}}, 2}},
      "01 (7) 01 (8) 02 (11) 03 (11) 01 (3) 04 (7) 07 (7) 01 (3) 08 (7) 09 (3) 01 (3) 01 (3) 0a "
      "(3) 0b (3) 0c (15) 01 (3) 01 (3) 7001 (7) 01 (3) 01 (3) 05 (3) 06 (3) 02 (3)");
  check_reply(wire_verb::allocate, allocate_reply{1, 2, 3, 4, 5, 6, {13}, places},
              "01 (7) 01 (3) 02 (3) 0304 (3) 06 (7) 05 (7) 01 (3) 0d (7) 07 (7) 01 (3) 08 (7) 09 "
              "(3) 01 (3) 01 (3) 0a (3) 0b (3) 0c (31)");
  check_reply(wire_verb::commit, commit_reply{1, 2}, "01 (7) 01 (3) 02 (76)");
  check_reply(wire_verb::place, place_reply{1, 2}, "01 (7) 01 (8) 02 (71)");
  check_reply(wire_verb::flush, flush_reply{}, "01 (88)");
  check_reply(wire_verb::join, join_reply{}, "01 (88)");
  check_reply(wire_verb::acknowledge, acknowledge_reply{}, "01 (88)");
  check_reply(wire_verb::locate,
              locate_reply{{incarnation{7}}, {"a"}, {{0, 1, 2}}, {block_state::whole}},
              "01 (32) 01 (3) 02 (24) 01 (3) 07 (7) 01 (3) 01 (3) 6101 (7) 01 (3) 02 (19)");
}

BOOST_AUTO_TEST_CASE(a_refusal_and_the_members_notice_have_the_released_bytes) {
  const auto refusal = bytes_of("0100050004 (3) 6c617465 (81)");
  BOOST_CHECK(encode_reply(error{errc::timeout, "late"}) == refusal);
  BOOST_CHECK(fails(decode_reply(wire_verb::pin, refusal), errc::timeout, "late"));
  const auto notice = bytes_of("01 (44) 07 (15) 01 (3) 08 (31)");
  BOOST_CHECK(encode(members_notice{incarnation{7}, {incarnation{8}}}) == notice);
  BOOST_CHECK(encode(must(decode_members_notice(notice))) == notice);
}

BOOST_AUTO_TEST_CASE(slots_that_a_released_client_fills_for_no_use_are_ignored) {
  const auto with_space_part_and_rank =
      bytes_of("01000b0105 (11) 01 (3) 6d01 (3) 7201 (3) 7440 (7) 04 (3) 02 (3) 01 (3) 03 (3) 01 "
               "(3) a1 (31) 01 (3) b2 (40) 06 (20) 01 (3) 02 (3) 02 (4) 01 (3) 6900");
  BOOST_CHECK(encode(must(decode_request(with_space_part_and_rank))) ==
              encode(locate_request{keys, locate_purpose::load, 5, "i", space}));
}

BOOST_AUTO_TEST_CASE(placement_messages_keep_their_bytes_and_name_another_version) {
  const auto check = [](const peers::message& message, const std::string& text) {
    BOOST_CHECK_MESSAGE(encode(message) == bytes_of(text), "writing " << text);
    BOOST_CHECK_MESSAGE(encode(must(peers::decode_message(bytes_of(text)))) == bytes_of(text),
                        "reading " << text);
  };
  check(peers::report{1, 2, 3, 4, 1}, "010000 01 (7) 02 (7) 03 (7) 04 (3) 01 (3)");
  peers::offer offer{
      1, peers::motive::drain, 2, {"m", "r", "t", 64, 1}, keys, {block_key{}}, {3}, {4}, places};
  check(
      offer,
      "010001 01 (7) 02 02 (3) 01 (3) 6d 01 (3) 72 01 (3) 74 40 (7) 01 (3) 01 (3) a1 (31) 01 (35) "
      "01 (3) 03 (3) 01 (3) 04 (7) 07 (7) 01 (3) 08 (7) 09 (3) 01 (3) 01 (3) 0a (3) 0b (3) 0c (3)");
  check(peers::copied{1}, "010002 01 (7)");
  check(peers::confirm{1, {2}}, "010003 01 (7) 01 (3) 02 (7)");
  check(peers::kept{1, {peers::taken::stored}, "p"}, "010004 01 (7) 01 (3) 02 01 (3) 70");
  check(peers::drop{1, keys}, "010005 01 01 (3) a1 (31)");
  check(peers::branch{1, 2, keys[0], 3}, "010006 01 (7) 02 (7) a1 (31) 03 (7)");
  check(peers::stopped{2, keys}, "010007 02 (3) 01 (3) a1 (31)");
  offer.checksums.clear();
  BOOST_CHECK(fails(peers::decode_message(encode(offer)), errc::protocol, "malformed"));
  BOOST_CHECK(
      fails(peers::decode_message(bytes_of("020002 01 (7)")), errc::protocol, "versions 2 and 1"));
}

BOOST_AUTO_TEST_CASE(a_field_out_of_range_is_refused) {
  const std::string too_long(max_name_bytes + 1, 'x');
  auto two_parents = blocks;
  two_parents.parent.push_back(keys[0]);
  auto falling_part = blocks;
  falling_part.part = {3, 1};
  auto no_part = blocks;
  no_part.part.clear();
  for (const auto& message :
       std::vector<request>{pin_request{two_parents}, place_request{falling_part},
                            allocate_request{no_part}, allocate_request{blocks, call_round{3}},
                            join_request{"g", {2, 2}, space}, join_request{"g", {0, 2}, {too_long}},
                            acknowledge_request{too_long}, probe_request{keys, too_long}})
    BOOST_CHECK(fails(decode_request(encode(message)), errc::protocol, "out of range"));
  auto unknown_verb = encode(flush_request{});
  unknown_verb[2] = std::byte{31};
  BOOST_CHECK(fails(decode_request(unknown_verb), errc::protocol, "out of range"));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
