#include <towpath/node/cluster/purge_keeper.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>

namespace towpath {

result<purge_keeper> purge_keeper::open(std::string path, purge_storage storage,
                                        std::shared_ptr<executor> saver) {
  TOWPATH_TRY(kept, storage.load(path));
  purge_keeper made;
  made.path_ = std::move(path);
  made.storage_ = std::move(storage);
  made.saver_ = std::move(saver);
  made.log_ = std::move(kept);
  return made;
}

std::vector<purge_record> purge_keeper::add(std::span<const purge_record> purges) {
  auto missed = log_.merge(purges);
  if (!missed.empty() && !path_.empty())
    saver_->post([save = storage_.save, copy = log_, path = path_] {
      if (const auto saved = save(copy, path); !saved)
        log(log_level::warning, "{}", saved.error().message);
    });
  return missed;
}

purge_keeper::comparison purge_keeper::catch_up(std::span<const std::byte> encoded) {
  auto theirs = purge_log::decode(encoded);
  if (!theirs) {
    log(log_level::warning, "{}", theirs.error().message);
    return {};
  }
  auto missed = add(theirs->records());
  return {std::move(missed), !theirs->merge(log_.records()).empty()};
}

} // namespace towpath
