#include <towpath/kv/tiers/disk/disk_file.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/mapping.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>

#include <atomic>
#include <mutex>
#include <vector>

#include <liburing.h>
#include <sys/statvfs.h>

namespace towpath::kv::disk {
namespace {

constexpr unsigned ring_entries = 256;

// A file system that is too small keeps this share of its free space for others.
constexpr std::uint64_t spared_share = 16;

class ring {
public:
  static std::unique_ptr<ring> create() {
    auto made = std::make_unique<ring>();
    made->open_ = ::io_uring_queue_init(ring_entries, &made->ring_, 0) == 0;
    return made->open_ ? std::move(made) : nullptr;
  }

  ring() = default;
  ring(const ring&) = delete;
  ring& operator=(const ring&) = delete;

  ~ring() {
    if (open_)
      ::io_uring_queue_exit(&ring_);
  }

  /// Drops from each operation what was moved. After false, the ring is of no further use.
  bool run(int file, file_direction direction, std::span<file_operation> operations) {
    for (auto& each : operations) {
      auto* entry = ::io_uring_get_sqe(&ring_);
      ::io_uring_prep_rw(direction == file_direction::write ? IORING_OP_WRITE : IORING_OP_READ,
                         entry, file, each.bytes.data(),
                         static_cast<unsigned>(std::min<std::size_t>(each.bytes.size(), gib)),
                         each.offset);
      ::io_uring_sqe_set_data(entry, &each);
    }
    const int submitted = ::io_uring_submit(&ring_);
    // The kernel may write to the memory until each has ended, so nothing cuts this short.
    for (int left = submitted; left > 0;) {
      io_uring_cqe* ended = nullptr;
      if (::io_uring_wait_cqe_nr(&ring_, &ended, left) != 0 || ended == nullptr)
        continue;
      auto& each = *static_cast<file_operation*>(::io_uring_cqe_get_data(ended));
      const auto moved = static_cast<std::size_t>(std::max(ended->res, 0));
      each = {each.offset + moved, each.bytes.subspan(moved)};
      ::io_uring_cqe_seen(&ring_, ended);
      --left;
    }
    return submitted == std::ssize(operations);
  }

private:
  io_uring ring_{};
  bool open_ = false;
};

class real_file final : public disk_file {
public:
  real_file(std::string name, unique_fd file, bool io_uring, bool direct)
      : name_(std::move(name)), file_(std::move(file)), io_uring_(io_uring) {
    if (direct && !set_direct(true))
      note_warning("disk_fallback", "direct",
                   quote(name_) + " has no direct I/O, so it goes through the page cache", 1,
                   log_level::info);
  }

  const std::string& name() const override { return name_; }

  std::uint64_t size() const override {
    struct stat facts {};
    return ::fstat(file_.get(), &facts) == 0 ? facts.st_size : 0;
  }

  std::uint64_t resize(std::uint64_t bytes) override {
    const auto before = size();
    if (struct statvfs system{};
        bytes > before && ::fstatvfs(file_.get(), &system) == 0 && system.f_blocks != 0) {
      const std::uint64_t free = system.f_bavail * system.f_frsize;
      const auto spared =
          std::min<std::uint64_t>(system.f_blocks * system.f_frsize / spared_share, gib);
      if (bytes - before > free)
        bytes = (before + free - std::min(free, spared)) / page_size * page_size;
    }
    int outcome = 0;
    do
      outcome = bytes > before ? ::fallocate(file_.get(), 0, 0, static_cast<off_t>(bytes)) : 0;
    while (outcome != 0 && errno == EINTR);
    // A failed fallocate can leave a part behind.
    const bool lacks_call = errno == EOPNOTSUPP || errno == ENOSYS || errno == EINVAL;
    const auto kept = outcome == 0 || lacks_call ? bytes : before;
    if (size() != kept && ::ftruncate(file_.get(), static_cast<off_t>(kept)) != 0)
      log(log_level::debug, "cannot resize {}: {}", quote(name_), describe_errno(errno));
    return std::min(size(), bytes);
  }

  void run(file_direction direction, std::span<file_operation> operations) noexcept override {
    std::vector<file_operation> left(operations.begin(), operations.end());
    run_on_ring(direction, left);
    // This also repeats what failed or was cut short, and finds the cause.
    for (std::size_t at = 0; at < left.size(); ++at)
      operations[at].failure = finish(direction, left[at]);
  }

  status flush() override {
    if (::fdatasync(file_.get()) != 0)
      return fail_errno(errc::io, "cannot flush {}", quote(name_));
    return {};
  }

private:
  bool set_direct(bool direct) {
    const int flags = ::fcntl(file_.get(), F_GETFL);
    return ((flags & O_DIRECT) != 0) != direct &&
           ::fcntl(file_.get(), F_SETFL, flags ^ O_DIRECT) == 0;
  }

  void run_on_ring(file_direction direction, std::span<file_operation> operations) {
    std::unique_lock lock{mutex_};
    if (!io_uring_ || operations.empty())
      return;
    if (idle_rings_.empty())
      idle_rings_.push_back(ring::create());
    auto mine = std::move(idle_rings_.back());
    idle_rings_.pop_back();
    if (!mine) {
      io_uring_ = false;
      return note_warning(
          "disk_fallback", "io_uring",
          fmt::format("io_uring is not available, so {} is used by plain calls", quote(name_)), 1,
          log_level::info);
    }
    lock.unlock();
    for (std::size_t at = 0; at < operations.size(); at += ring_entries)
      if (!mine->run(
              file_.get(), direction,
              operations.subspan(at, std::min<std::size_t>(ring_entries, operations.size() - at))))
        return;
    lock.lock();
    idle_rings_.push_back(std::move(mine));
  }

  int finish(file_direction direction, file_operation rest) {
    while (!rest.bytes.empty()) {
      const auto offset = static_cast<off_t>(rest.offset);
      const auto moved = direction == file_direction::write
                             ? ::pwrite(file_.get(), rest.bytes.data(), rest.bytes.size(), offset)
                             : ::pread(file_.get(), rest.bytes.data(), rest.bytes.size(), offset);
      const int cause = moved < 0 ? errno : ENODATA;
      if (moved > 0)
        rest = {rest.offset + moved, rest.bytes.subspan(moved)};
      else if (rest.offset % page_size != 0 && cause == EINVAL)
        return ENODATA;
      // Some file systems take the flag, and then refuse pages of this size.
      else if (cause != EINTR && !(cause == EINVAL && set_direct(false)))
        return cause;
    }
    return 0;
  }

  std::string name_;
  unique_fd file_;
  std::mutex mutex_;
  bool io_uring_;
  std::vector<std::unique_ptr<ring>> idle_rings_;
};

} // namespace

std::unique_ptr<disk_file> make_disk_file(std::string name, unique_fd file, bool io_uring,
                                          bool direct) {
  return std::make_unique<real_file>(std::move(name), std::move(file), io_uring, direct);
}

} // namespace towpath::kv::disk
