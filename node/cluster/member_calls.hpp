#pragma once

#include <towpath/control/control_v1.hpp>
#include <towpath/core/time.hpp>
#include <towpath/messages/cluster_actor.hpp>

#include <functional>
#include <map>

namespace towpath {

/// Control calls that go to all members at once, and wait until each has answered, has left, or has
/// run out of time.
class member_calls {
public:
  /// Returns what to send to each of `members`. `done` gets `absent` back with the answers.
  byte_buffer begin(const control::request& question, const std::vector<member>& members,
                    member_answers absent, time_point deadline,
                    std::function<void(member_answers)> done);

  /// For the member that is asked. `respond` gets the payload of its answer, on any thread.
  static void serve(const byte_buffer& payload, const std::function<void(control::call)>& gateway,
                    std::function<void(byte_buffer)> respond);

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
    control::request question;
  };

  std::map<std::uint64_t, round> rounds_;
  std::uint64_t last_number_ = 0;
};

} // namespace towpath
