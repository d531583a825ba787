#include <towpath/kv/tiers/disk/kept_files.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/per_process.hpp>
#include <towpath/core/text.hpp>

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <list>

namespace towpath::kv::disk {
namespace {

constexpr std::size_t max_files = 64;
// A file that the node has removed keeps its space on the disk for as long as it is open here.
constexpr duration longest_idle = std::chrono::minutes{1};

struct open_file {
  std::shared_ptr<gpu::port> way;
  unique_fd descriptor;
  struct stat facts {};
  std::unique_ptr<gpu::direct_file> direct;
  time_point used;
};

result<std::shared_ptr<open_file>> open_for(gpu::port& way, const std::string& path) {
  constexpr int flags = O_RDONLY | O_CLOEXEC | O_NOFOLLOW;
  auto made = std::make_shared<open_file>();
  made->way = way.shared_from_this();
  made->descriptor = unique_fd{::open(path.c_str(), flags | O_DIRECT)};
  if (!made->descriptor)
    made->descriptor = unique_fd{::open(path.c_str(), flags)};
  if (!made->descriptor || ::fstat(made->descriptor.get(), &made->facts) != 0)
    return fail_errno(errc::io, "cannot open {}", quote(path));
  TOWPATH_TRY(direct, way.hardware().open_file(made->descriptor.get()));
  made->direct = std::move(direct);
  return made;
}

/// Files are known by their inodes, so one that was replaced is opened anew. None is closed under
/// the lock.
class file_table {
public:
  std::shared_ptr<open_file> find(const gpu::port& way, const struct stat& facts) {
    const std::lock_guard lock{mutex_};
    const auto found = std::ranges::find_if(files_, [&](const auto& each) {
      return each->way.get() == &way && each->facts.st_dev == facts.st_dev &&
             each->facts.st_ino == facts.st_ino;
    });
    if (found == files_.end())
      return nullptr;
    files_.splice(files_.begin(), files_, found);
    files_.front()->used = steady_clock::now();
    return files_.front();
  }

  void add(std::shared_ptr<open_file> file) {
    file_list closing;
    const std::lock_guard lock{mutex_};
    if (!expiring_ && !expire_later(longest_idle))
      return;
    file->used = steady_clock::now();
    files_.push_front(std::move(file));
    if (files_.size() > max_files)
      closing.splice(closing.end(), files_, std::prev(files_.end()));
  }

private:
  using file_list = std::list<std::shared_ptr<open_file>>;

  bool expire_later(duration delay) {
    return expiring_ = gpu::run_in_background(delay, [this] { expire(); });
  }

  void expire() {
    file_list closing;
    const std::lock_guard lock{mutex_};
    const auto oldest_kept = steady_clock::now() - longest_idle;
    while (!files_.empty() && files_.back()->used <= oldest_kept)
      closing.splice(closing.end(), files_, std::prev(files_.end()));
    expiring_ = false;
    if (!files_.empty())
      expire_later(files_.back()->used - oldest_kept);
  }

  std::mutex mutex_;
  /// The one that was used last comes first.
  file_list files_;
  bool expiring_ = false;
};

} // namespace

result<std::shared_ptr<gpu::direct_file>> open_kept_file(gpu::port& way, const std::string& path) {
  auto& table = per_process<file_table>([] { return std::make_unique<file_table>(); });
  struct stat facts {};
  auto file = ::lstat(path.c_str(), &facts) == 0 ? table.find(way, facts) : nullptr;
  if (!file) {
    TOWPATH_TRY(opened, open_for(way, path));
    table.add(file = opened);
  }
  return std::shared_ptr<gpu::direct_file>{file, file->direct.get()};
}

} // namespace towpath::kv::disk
