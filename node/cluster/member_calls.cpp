#include <towpath/node/cluster/member_calls.hpp>

#include <towpath/core/fail.hpp>

#include <algorithm>

namespace towpath {

byte_buffer member_calls::begin(const control::request& question,
                                const std::vector<member>& members, member_answers absent,
                                time_point deadline, std::function<void(member_answers)> done) {
  auto& asked =
      rounds_[++last_number_] = {{}, std::move(absent), deadline, std::move(done), question};
  for (const auto& each : members)
    asked.awaited.emplace(each.link, each);
  const auto text = *control::v1::encode(question);
  wire_writer write;
  write(last_number_, text.verb, text.body);
  return write.take();
}

void member_calls::serve(const byte_buffer& payload,
                         const std::function<void(control::call)>& gateway,
                         std::function<void(byte_buffer)> respond) {
  std::uint64_t number = 0;
  control::v1::call wanted;
  wire_reader{payload}(number, wanted.verb, wanted.body);
  control::v1::serve(wanted, gateway,
                     [number, respond = std::move(respond)](const control::v1::answer& answer) {
                       wire_writer write;
                       write(number, answer.code, answer.body);
                       respond(write.take());
                     });
}

void member_calls::on_answer(const peer_message& received) {
  std::uint64_t number = 0;
  control::v1::answer answer;
  wire_reader{received.payload}(number, answer.code, answer.body);
  if (const auto found = rounds_.find(number); found != rounds_.end())
    if (const auto from = found->second.awaited.extract(received.link))
      found->second.gathered.answers.emplace_back(
          from.mapped(), control::v1::decode(found->second.question, answer));
}

void member_calls::set_members(const std::vector<member>& members) {
  for (auto& [number, each] : rounds_)
    std::erase_if(each.awaited, [&](const auto& asked) {
      return std::ranges::count(members, asked.first, &member::link) == 0;
    });
}

time_point member_calls::advance(time_point now) {
  auto next = never;
  for (auto each = rounds_.begin(); each != rounds_.end();) {
    auto& [awaited, gathered, deadline, done, question] = each->second;
    if (!awaited.empty() && now < deadline) {
      next = std::min(next, each++->second.deadline);
      continue;
    }
    for (const auto& [link, silent] : awaited)
      gathered.answers.emplace_back(silent, fail(errc::timeout, "it does not answer"));
    done(std::move(gathered));
    each = rounds_.erase(each);
  }
  return next;
}

} // namespace towpath
