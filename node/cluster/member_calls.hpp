#pragma once

#include <towpath/core/time.hpp>
#include <towpath/messages/members.hpp>

#include <functional>
#include <map>

namespace towpath {

/// Control calls that go to all members at once, and wait until each has answered, has left, or has
/// run out of time.
class member_calls {
public:
  struct call {
    std::uint64_t number = 0;
    std::string verb;
    std::string body;
  };

  /// Returns what to send to each of `members`. `done` gets `absent` back with the answers.
  byte_buffer begin(const std::string& verb, const std::string& body,
                    const std::vector<member>& members, member_answers absent, time_point deadline,
                    std::function<void(member_answers)> done);

  /// For the member that is asked. A `code` of zero is success.
  static call decode_call(const byte_buffer& payload);
  static byte_buffer encode_answer(std::uint64_t number, std::uint16_t code,
                                   const std::string& body);

  void on_answer(const peer_message& received);
  void set_members(const std::vector<member>& members);

  /// Ends those that are due, and returns the next deadline.
  time_point advance(time_point now);

private:
  struct round {
    std::map<channel_id, member> awaited;
    member_answers gathered;
    time_point deadline;
    std::function<void(member_answers)> done;
  };

  std::map<std::uint64_t, round> rounds_;
  std::uint64_t last_number_ = 0;
};

} // namespace towpath
