#include <towpath/core/warnings.hpp>

#include <towpath/core/log.hpp>

#include <map>
#include <mutex>

namespace towpath {
namespace {

constexpr std::size_t max_subjects_per_kind = 16;

struct record {
  std::mutex mutex;
  std::map<std::string, std::map<std::string, warning, std::less<>>, std::less<>> kinds;
};

// Never destroyed, since threads may warn while the process exits.
record& the_record() {
  static auto* const instance = new record;
  return *instance;
}

} // namespace

void note_warning(std::string_view kind, std::string_view subject, std::string message,
                  std::uint64_t count, log_level level) {
  auto& [mutex, kinds] = the_record();
  std::unique_lock lock{mutex};
  auto& subjects = kinds[std::string{kind}];
  if (subjects.size() >= max_subjects_per_kind && !subjects.contains(subject))
    subject = {};
  const auto [entry, is_first] = subjects.try_emplace(std::string{subject});
  entry->second.count += count;
  if (!is_first) {
    entry->second.message = std::move(message);
    return;
  }
  entry->second = {std::string{kind}, std::string{subject}, message, count};
  lock.unlock();
  log(level, "{}", message);
}

std::vector<warning> noted_warnings() {
  auto& [mutex, kinds] = the_record();
  const std::lock_guard lock{mutex};
  std::vector<warning> all;
  for (const auto& [kind, subjects] : kinds)
    for (const auto& [subject, each] : subjects)
      all.push_back(each);
  return all;
}

} // namespace towpath
