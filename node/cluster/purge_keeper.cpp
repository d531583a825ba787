#include <towpath/node/cluster/purge_keeper.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/warnings.hpp>

#include <algorithm>

namespace towpath {
namespace {

constexpr std::chrono::seconds max_clock_skew{5};

} // namespace

result<purge_keeper> purge_keeper::open(std::vector<std::string> paths, purge_storage storage,
                                        std::shared_ptr<executor> saver,
                                        std::function<wall_time()> clock) {
  purge_keeper made;
  auto& copies = made.other_copies_;
  for (const auto& path : paths) {
    TOWPATH_TRY(kept, storage.load(path));
    copies.push_back(std::move(kept));
  }
  if (!copies.empty())
    made.log_ = *std::ranges::max_element(copies, {}, &purge_log::newest);
  std::erase_if(copies, [&made](const purge_log& each) {
    return each.covers(made.log_) && made.log_.covers(each);
  });
  made.files_ = std::make_shared<files>(files{std::move(paths), std::move(storage)});
  made.saver_ = std::move(saver);
  made.clock_ = std::move(clock);
  return made;
}

missed_purges purge_keeper::start() {
  const auto now = clock_();
  const bool was_ahead = log_.distrust(now + std::chrono::milliseconds{1}, now);
  if (was_ahead)
    note_warning("times_in_the_future", "purges",
                 "the list of purges has times in the future, which now count as the present; the "
                 "clock was set back, or is wrong");
  const auto copies = std::exchange(other_copies_, {});
  for (const auto& each : copies)
    log_.merge(each, now);
  if (was_ahead || !copies.empty())
    save(true);
  return {.repeated = log_.to_repeat()};
}

void purge_keeper::add(const purge_record& made, wall_time begun_at,
                       std::function<void(status)> on_saved) {
  save(log_.add(made, begun_at), std::move(on_saved));
}

void purge_keeper::on_clock_set_back(std::chrono::milliseconds step) {
  // Blocks that are not written yet have moved back by `step`, and must not pass a cutoff either.
  if (const auto now = clock_(); log_.distrust(now - step - std::chrono::seconds{1}, now))
    save(true);
}

void purge_keeper::save(bool has_changed, std::function<void(status)> on_saved) {
  version_ += has_changed ? 1 : 0;
  if (files_->paths.empty())
    return on_saved ? on_saved({}) : void();
  saver_->post([to = files_, copy = log_, version = version_, on_saved = std::move(on_saved)] {
    status outcome;
    if (version > to->saved_version)
      for (const auto& path : to->paths)
        if (auto saved = to->storage.save(copy, path); !saved) {
          note_warning("purge_list_not_saved", path, saved.error().message);
          outcome = std::move(saved);
        }
    if (outcome)
      to->saved_version = std::max(to->saved_version, version);
    if (on_saved)
      on_saved(outcome);
  });
}

purge_keeper::comparison purge_keeper::catch_up(std::span<const std::byte> encoded) {
  const auto theirs = purge_log::decode(encoded);
  if (!theirs) {
    note_warning("purge_list_damaged", "members",
                 "from a member or etcd: " + theirs.error().message);
    return {};
  }
  const auto now = clock_();
  // A clock that seems to be behind may only be that of a message which has waited.
  if (const auto ahead = theirs->sent_at().value_or(now) - now; ahead > max_clock_skew)
    note_warning(
        "clock_skew", {},
        fmt::format("a member's clock is {} s ahead of this node's; synchronise the clocks",
                    std::chrono::round<std::chrono::seconds>(ahead).count()));
  auto missed = log_.merge(*theirs, now);
  if (!missed.empty())
    save(true);
  return {std::move(missed), !theirs->covers(log_)};
}

} // namespace towpath
