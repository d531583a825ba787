#include <towpath/node/cluster/purge_log.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include <fcntl.h>

namespace towpath {
namespace {

using namespace std::chrono_literals;

constexpr std::uint32_t magic = 0x67705754; // "TWpg"
constexpr std::uint32_t format_version = 1;

// The log is one value in etcd, which takes 1.5 MiB. The limits lie just below those of the first
// release, so that its nodes forget nothing more.
constexpr std::size_t max_records = 4000;
constexpr std::size_t max_name_bytes = 500 * kib;

// The clocks of two members count as equal within this, which a message may take.
constexpr auto clock_tolerance = 1s;

/// Far enough from the limits of the type that sums of a few cannot overflow.
wall_time time_of(std::int64_t milliseconds) {
  constexpr std::int64_t limit = std::int64_t{1} << 53U;
  return wall_time{std::chrono::milliseconds{std::clamp(milliseconds, -limit, limit)}};
}

std::int64_t count_of(wall_time time) {
  return time.time_since_epoch().count();
}

std::vector<std::string> as_list(const std::optional<std::string>& name) {
  return name ? std::vector{*name} : std::vector<std::string>{};
}

std::optional<std::string> from_list(const std::vector<std::string>& names) {
  return names.empty() ? std::nullopt : std::optional{names[0]};
}

std::size_t bytes_of(const std::optional<std::string>& name) {
  return name ? name->size() : 0;
}

/// The latest reading that is not in the future. Any one of the clocks may have been wrong, and a
/// cutoff that is too early would leave purged blocks behind.
wall_time latest_plausible(std::initializer_list<wall_time> readings, wall_time now) {
  std::optional<wall_time> latest;
  for (const auto each : readings)
    if (each <= now + clock_tolerance)
      latest = std::max(latest.value_or(each), each);
  return std::min(latest.value_or(now), now);
}

} // namespace

std::optional<wall_time> purge_log::covered_until(const names& whose) const {
  std::optional<wall_time> latest;
  for (const auto& wider : {whose, names{whose.first, {}}, names{{}, whose.second}, names{}})
    if (const auto found = entries_.find(wider); found != entries_.end())
      latest = std::max(latest.value_or(wall_time::min()), found->second.made_at);
  return latest;
}

purge_record purge_log::stamp(const purge_filter& filter, wall_time now) const {
  const auto covered = covered_until({filter.model, filter.tenant});
  return {filter, covered ? std::max(now, *covered + 1ms) : now};
}

bool purge_log::insert(const names& whose, entry fresh) {
  if (covered_until(whose) >= fresh.made_at)
    return false;
  std::erase_if(entries_, [&](const auto& each) {
    return each.second.made_at <= fresh.made_at &&
           (!whose.first || whose.first == each.first.first) &&
           (!whose.second || whose.second == each.first.second);
  });
  entries_[whose] = fresh;
  has_forgotten_ = has_forgotten_ && whose != names{};
  return true;
}

std::vector<const purge_log::entry_map::value_type*> purge_log::in_order() const {
  std::vector<const entry_map::value_type*> all;
  all.reserve(entries_.size());
  for (const auto& each : entries_)
    all.push_back(&each);
  std::ranges::stable_sort(all, {}, [](const auto* each) { return each->second.made_at; });
  return all;
}

void purge_log::forget_oldest() {
  std::size_t bytes = 0;
  for (const auto& [whose, each] : entries_)
    bytes += bytes_of(whose.first) + bytes_of(whose.second);
  if (bytes <= max_name_bytes && entries_.size() <= max_records)
    return;
  entry forgotten{wall_time::min(), wall_time::min(), false};
  auto count = entries_.size() + 1;
  for (const auto* each : in_order()) {
    if (bytes <= max_name_bytes && count <= max_records)
      break;
    bytes -= bytes_of(each->first.first) + bytes_of(each->first.second);
    --count;
    forgotten.made_at = each->second.made_at;
    forgotten.cutoff = std::max(forgotten.cutoff, each->second.cutoff);
  }
  has_forgotten_ = insert({}, forgotten) || has_forgotten_;
}

bool purge_log::add(const purge_record& made, wall_time begun_at) {
  const bool is_new =
      insert({made.filter.model, made.filter.tenant}, {time_of(count_of(made.made_at)), begun_at});
  forget_oldest();
  return is_new;
}

/// Members exchange whole logs. So a node that knows the last purge that was forgotten, or the one
/// after it, has also heard of all before.
bool purge_log::was_there_for_all_forgotten_by(const purge_log& theirs) const {
  const auto until = theirs.entries_.at({}).made_at;
  if (std::ranges::any_of(entries_, [&](const auto& each) { return each.second.made_at == until; }))
    return true;
  for (const auto* each : theirs.in_order())
    if (each->first != names{})
      return covered_until(each->first) >= each->second.made_at;
  return false;
}

missed_purges purge_log::merge(const purge_log& theirs, wall_time now) {
  auto skew = now - theirs.sent_at_.value_or(now);
  skew = std::chrono::abs(skew) > clock_tolerance ? skew : 0ms;
  const bool missed_no_forgotten = theirs.has_forgotten_ && was_there_for_all_forgotten_by(theirs);
  const bool knew_none = entries_.empty();
  missed_purges missed;
  for (const auto& [whose, each] : theirs.entries_) {
    const auto cutoff = latest_plausible({each.made_at, each.cutoff, each.cutoff + skew}, now);
    const bool is_forgotten = theirs.has_forgotten_ && whose == names{};
    const bool applies = !is_forgotten || (!missed_no_forgotten && !knew_none);
    if (!insert(whose, {each.made_at, cutoff, applies}))
      continue;
    has_forgotten_ = has_forgotten_ || is_forgotten;
    if (applies)
      missed.fresh.push_back({{whose.first, whose.second}, cutoff});
    else if (!missed_no_forgotten)
      missed.unknown_until = cutoff;
    if (is_forgotten && !missed_no_forgotten)
      note_warning("purges_forgotten", {},
                   fmt::format("the members no longer know their oldest purges, so this node drops "
                               "all blocks that are as old{}",
                               knew_none ? " from memory and disk; if it has an S3 prefix to "
                                           "itself and was away for them, purge again"
                                         : ", since it was away for some of them"));
  }
  forget_oldest();
  return missed;
}

bool purge_log::covers(const purge_log& other) const {
  return std::ranges::all_of(other.entries_, [this](const auto& each) {
    return covered_until(each.first) >= each.second.made_at;
  });
}

std::vector<purge_record> purge_log::to_repeat() const {
  std::vector<purge_record> all;
  // A block of the cutoff's own millisecond may have come after the purge.
  for (const auto& [whose, each] : entries_)
    if (each.is_repeated)
      all.push_back({{whose.first, whose.second}, each.cutoff - 1ms});
  return all;
}

bool purge_log::distrust(wall_time from, wall_time now) {
  bool any = false;
  for (auto& [whose, each] : entries_)
    if (each.cutoff >= from && (each.is_repeated || each.cutoff > now)) {
      each = {each.made_at, std::min(each.cutoff, now), false};
      any = true;
    }
  return any;
}

std::vector<purge_record> purge_log::records() const {
  std::vector<purge_record> all;
  for (const auto* each : in_order())
    all.push_back({{each->first.first, each->first.second}, each->second.made_at});
  return all;
}

wall_time purge_log::newest() const {
  auto latest = wall_time::min();
  for (const auto& [whose, each] : entries_)
    latest = std::max(latest, each.made_at);
  return latest;
}

// What the first release did not have lies in an extra record, as a second name of its model. That
// release reads only the first name, which is empty and so matches no block.
byte_buffer purge_log::encode(std::optional<wall_time> now) const {
  const auto all = in_order();
  std::vector<std::int64_t> cutoffs;
  std::vector<std::uint8_t> repeats;
  for (const auto* each : all) {
    cutoffs.push_back(count_of(each->second.cutoff));
    repeats.push_back(each->second.is_repeated ? 1 : 0);
  }
  wire_writer notes;
  notes(static_cast<std::uint8_t>(has_forgotten_), now ? count_of(*now) : std::int64_t{0}, cutoffs,
        repeats);
  wire_writer write;
  write(magic, format_version, static_cast<std::uint32_t>(all.size() + 1));
  write(std::int64_t{0}, std::vector{byte_buffer{}, notes.take()}, as_list(""));
  for (const auto* each : all)
    write(count_of(each->second.made_at), as_list(each->first.first), as_list(each->first.second));
  auto bytes = write.take();
  const auto checksum = checksum_of(bytes);
  std::ranges::copy(std::as_bytes(std::span{&checksum, 1}), std::back_inserter(bytes));
  return bytes;
}

result<purge_log> purge_log::decode(std::span<const std::byte> bytes) {
  purge_log found;
  if (bytes.empty())
    return found;
  wire_reader read{bytes};
  std::uint32_t mark = 0;
  std::uint32_t version = 0;
  std::uint32_t count = 0;
  read(mark, version, count);
  if (mark == magic && version > format_version)
    return fail(errc::protocol, "the list of purges has the format {}, and this release knows {}",
                version, format_version);
  std::optional<std::uint8_t> has_forgotten;
  std::int64_t sent_at = 0;
  std::vector<std::int64_t> cutoffs;
  std::vector<std::uint8_t> repeats;
  std::size_t name_bytes = 0;
  for (std::size_t at = 0; count != 0 && read.ok(); --count) {
    std::int64_t made_at = 0;
    std::vector<std::string> model;
    std::vector<std::string> tenant;
    read(made_at, model, tenant);
    const names whose{from_list(model), from_list(tenant)};
    if (whose.first == "") {
      if (model.size() > 1)
        wire_reader{std::as_bytes(std::span{model[1]})}(has_forgotten.emplace(), sent_at, cutoffs,
                                                        repeats);
      continue;
    }
    found.entries_[whose] = {time_of(made_at), time_of(at < cutoffs.size() ? cutoffs[at] : made_at),
                             at >= repeats.size() || repeats[at] != 0};
    name_bytes += bytes_of(whose.first) + bytes_of(whose.second);
    ++at;
  }
  std::uint64_t checksum = 0;
  read(checksum);
  if (!read.complete() || checksum != checksum_of(bytes.first(bytes.size() - sizeof checksum)))
    return fail(errc::io, "the list of purges is damaged");
  if (sent_at != 0)
    found.sent_at_ = time_of(sent_at);
  // The first release does not say whether it has forgotten any, but only a full log can have.
  const bool is_full =
      found.entries_.size() > max_records / 10 * 9 || name_bytes > max_name_bytes / 10 * 9;
  found.has_forgotten_ =
      found.entries_.contains({}) && (has_forgotten ? *has_forgotten != 0 : is_full);
  if (found.has_forgotten_ && !has_forgotten)
    found.entries_.at({}).is_repeated = false;
  return found;
}

result<purge_log> purge_log::load(const std::string& path) {
  if (std::error_code problem; !std::filesystem::exists(path, problem) && !problem)
    return purge_log{};
  std::ifstream file{path, std::ios::binary};
  std::string text(2 * mib, '\0');
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  auto found = text.empty() ? fail(errc::io, "the list of purges is empty, or cannot be read")
                            : decode(std::as_bytes(std::span{text}));
  if (found || found.error().code == errc::protocol)
    return found ? found : about(path, found.error());
  note_warning("purge_list_damaged", path,
               fmt::format("{}: {}; nodes that were away will not hear of its purges from this one",
                           path, found.error().message));
  return purge_log{};
}

status purge_log::save(const std::string& path) const {
  const auto bytes = encode();
  const auto draft = path + ".new";
  const unique_fd file{
      ::open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600)};
  std::span rest{bytes};
  for (ssize_t written = 0;
       file && !rest.empty() && (written = ::write(file.get(), rest.data(), rest.size())) > 0;)
    rest = rest.subspan(written);
  if (!rest.empty() || ::fsync(file.get()) != 0 || ::rename(draft.c_str(), path.c_str()) != 0)
    return fail_errno(errc::io, "cannot write {}", path);
  // Some shared file systems cannot sync a directory, and have no need to.
  const unique_fd folder{::open(std::filesystem::path{path}.parent_path().c_str(),
                                O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  if (!folder || (::fsync(folder.get()) != 0 && errno != EINVAL))
    return fail_errno(errc::io, "cannot sync the directory of {}", path);
  return {};
}

} // namespace towpath
