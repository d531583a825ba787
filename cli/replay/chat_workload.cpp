#include <towpath/cli/replay/trace.hpp>

#include <random>

namespace towpath::cli {
namespace {

constexpr std::size_t request_count = 4000;
constexpr std::size_t system_prompt_count = 8;
constexpr std::size_t open_conversations = 100;
constexpr std::uint64_t mean_turns = 6;

} // namespace

std::vector<trace_request> generate_chats(std::uint64_t seed) {
  // The engine's raw output is the same in every standard library; the distributions are not.
  std::mt19937_64 random{seed};
  const auto extend = [&random](trace_ids& prompt, std::uint64_t max_blocks) {
    for (auto added = 1 + random() % max_blocks; added > 0; --added)
      prompt.push_back(random());
  };
  std::vector<trace_ids> system_prompts(system_prompt_count);
  for (auto& prompt : system_prompts)
    extend(prompt, 4);

  std::vector<trace_ids> conversations(open_conversations);
  std::vector<trace_request> requests;
  while (requests.size() < request_count) {
    auto& history = conversations[random() % conversations.size()];
    if (history.empty())
      history = system_prompts[random() % system_prompts.size()];
    extend(history, 6);
    requests.push_back({history});
    if (random() % mean_turns == 0)
      history.clear();
  }
  return requests;
}

} // namespace towpath::cli
