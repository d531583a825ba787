#include <towpath/kv/tiers/disk/disk_tier.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/paths.hpp>
#include <towpath/core/setting_values.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/kv/tiers/disk/disk_medium.hpp>
#include <towpath/kv/tiers/disk/gds_file.hpp>
#include <towpath/kv/tiers/tier_registry.hpp>

#include <charconv>
#include <filesystem>
#include <thread>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

namespace towpath::kv::disk {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr std::uint64_t min_bytes_per_directory = 64 * kib;
constexpr std::uint64_t max_files = 16384;
constexpr std::size_t max_directories = 64;

// The kernel may still be finishing the writes of a node that was killed.
constexpr auto wait_for_old_writes = 5s;

unsigned direct_threads_of(const disk_settings& settings) {
  return settings.io == "gds_mt" ? 8 : settings.io == "gds" ? 1 : 0;
}

result<disk_settings> settings_of(const tier_settings& tier, const std::string& default_io) {
  const auto& given = tier.settings;
  disk_settings settings{.directories = list_in(given, "path"),
                         .size = tier.size,
                         .io = given.contains("io") ? given.at("io") : default_io};
  if (settings.directories.empty())
    return fail(errc::invalid_argument, "it needs a path, or a list of them");
  for (auto& each : settings.directories) {
    TOWPATH_TRY(path, expand_path(each));
    each = path;
  }
  for (const auto& [key, value] :
       {std::pair{"io_uring", &settings.io_uring}, std::pair{"direct", &settings.direct}}) {
    const auto parsed = parse_switch(given.contains(key) ? given.at(key) : "true");
    if (!parsed)
      return about(key, parsed.error());
    *value = *parsed;
  }
  return settings;
}

tier_type disk_type(std::string name, int priority, const std::string& default_io) {
  return {.name = std::move(name),
          .keys = {"path", "io", "io_uring", "direct"},
          .open = [default_io](const tier_settings& tier) -> result<std::shared_ptr<medium>> {
            TOWPATH_TRY(settings, settings_of(tier, default_io));
            return open_disk(settings);
          },
          .check = [default_io](const tier_settings& tier) -> status {
            TOWPATH_TRY(settings, settings_of(tier, default_io));
            return check_settings(settings);
          },
          .priority = priority,
          .state_folder =
              [default_io](const tier_settings& tier) {
                const auto settings = settings_of(tier, default_io);
                return settings ? settings->directories[0] : "";
              }};
}

backend gds_backend_named(const std::string& name) {
  return tier_backend(disk_type(name, 40, name), gpu::probe_for(gpu::library::cufile));
}

std::string file_name(std::uint64_t number) {
  return fmt::format("towpath-{}.pool", number);
}

std::optional<std::uint64_t> number_of(const std::string& name) {
  std::uint64_t number = 0;
  const auto digits = std::min(name.find('-') + 1, name.size());
  std::from_chars(name.data() + digits, name.data() + name.size(), number);
  return name == file_name(number) ? std::optional{number} : std::nullopt;
}

/// What the files of one directory may take. The rest is for the file system's own records of them.
std::uint64_t share_of(const disk_settings& settings) {
  const auto share = settings.size / settings.directories.size();
  return (share - 4 * page_size - share / pages_per_group) / page_size * page_size;
}

struct directory {
  fs::path path;
  unique_fd lock;
  std::vector<std::uint64_t> files;
};

status check_version(const fs::path& path) {
  const unique_fd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK)};
  std::array<std::byte, 16> label{};
  if (!file || ::read(file.get(), label.data(), label.size()) < 0)
    return fail_errno(errc::io, "cannot read {}", quote(path.string()));
  if (const auto version = version_in(label); version > format_version)
    return fail(errc::protocol,
                "{} has the disk format {}, and this release knows only up to {}; upgrade Towpath, "
                "or use another directory",
                quote(path.string()), *version, format_version);
  return {};
}

status lock_and_check(directory& place) {
  const auto name = quote(place.path.string());
  place.lock = unique_fd{::open(place.path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  if (!place.lock)
    return fail_errno(errc::invalid_argument, "cannot open the directory {}", name);
  if (::flock(place.lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    return fail(errc::io, "the directory {} is in use by another node, or is named twice", name);
  std::error_code problem;
  for (fs::directory_iterator entry{place.path, problem}; !problem && entry != end(entry);
       entry.increment(problem))
    if (const auto number = number_of(entry->path().filename())) {
      TOWPATH_CHECK(check_version(entry->path()));
      place.files.push_back(*number);
    }
  if (problem)
    return fail(errc::io, "cannot list {}: {}", name, problem.message());
  return {};
}

status create(const fs::path& path) {
  std::error_code problem;
  // Some shared file systems have no modes to set.
  if (fs::create_directories(path, problem))
    ::chmod(path.c_str(), 0700);
  if (problem)
    return fail(errc::invalid_argument, "cannot create the directory {}: {}", quote(path.string()),
                problem.message());
  return {};
}

/// On NFS a directory's lock holds only on this machine, but a file's holds on all.
status lock_file(const unique_fd& file, const fs::path& path) {
  const auto deadline = steady_clock::now() + wait_for_old_writes;
  for (; ::flock(file.get(), LOCK_EX | LOCK_NB) != 0; std::this_thread::sleep_for(1ms)) {
    if (const int cause = errno; cause != EWOULDBLOCK) {
      note_warning(
          "no_file_locks", path.parent_path().string(),
          fmt::format("cannot lock {}: {}; make sure that no other node uses its directory",
                      quote(path.string()), describe_errno(cause)));
      break;
    }
    if (steady_clock::now() > deadline)
      return fail(errc::io, "{} is in use by another node", quote(path.string()));
  }
  return {};
}

result<std::unique_ptr<disk_file>> open_file(const fs::path& path, const disk_settings& settings) {
  unique_fd file{::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600)};
  if (!file)
    return fail_errno(errc::io, "cannot open {}", quote(path.string()));
  TOWPATH_CHECK(lock_file(file, path));
  if (const auto threads = direct_threads_of(settings); threads != 0) {
    // Clients open it by this name.
    std::error_code ignored;
    return make_gds_file(fs::absolute(path, ignored), std::move(file), settings.direct, threads);
  }
  return make_disk_file(path, std::move(file), settings.io_uring, settings.direct);
}

} // namespace

status check_settings(const disk_settings& settings) {
  const auto& directories = settings.directories;
  if (direct_threads_of(settings) != 0)
    TOWPATH_CHECK(backend_registry::global().validate(settings.io, {"tier", "store"}));
  else if (settings.io != "auto")
    return fail(errc::invalid_argument, "disk_io is {}, not auto, gds or gds_mt",
                quote(settings.io));
  if (directories.empty())
    return settings.size == 0
               ? status{}
               : fail(errc::invalid_argument, "a disk size needs a directory; give --disk");
  for (const auto& path : directories)
    if (path.empty() || path.find('\0') != std::string::npos)
      return fail(errc::invalid_argument, "{} is no path for the disk tier", quote(path));
  if (settings.size == 0)
    return fail(errc::invalid_argument,
                "the disk tier needs a size; give --disk-size, like 100GiB");
  if (directories.size() > max_directories)
    return fail(errc::invalid_argument, "the disk tier has {} directories; the limit is {}",
                directories.size(), max_directories);
  if (settings.size / directories.size() < min_bytes_per_directory ||
      settings.size > max_files * max_file_bytes)
    return fail(errc::invalid_argument, "the disk size is {}; it must be from {} a directory to {}",
                format_size(settings.size), format_size(min_bytes_per_directory),
                format_size(max_files * max_file_bytes));
  return {};
}

result<std::shared_ptr<medium>> open_disk(const disk_settings& settings) {
  TOWPATH_CHECK(check_settings(settings));
  std::vector<directory> places;
  places.reserve(settings.directories.size());
  for (const auto& path : settings.directories) {
    auto& place = places.emplace_back(directory{path});
    if (std::error_code ignored; fs::exists(path, ignored))
      TOWPATH_CHECK(lock_and_check(place));
  }
  const auto share = share_of(settings);
  const auto count = divide_up(share, max_file_bytes);
  for (auto& place : places)
    if (!place.lock) {
      TOWPATH_CHECK(create(place.path));
      TOWPATH_CHECK(lock_and_check(place));
    }
  std::vector<std::unique_ptr<block_file>> files;
  for (std::uint64_t number = 0; number < count; ++number)
    for (const auto& place : places) {
      TOWPATH_TRY(file, open_file(place.path / file_name(number), settings));
      files.push_back(std::make_unique<block_file>(
          std::move(file), std::min(max_file_bytes, share - number * max_file_bytes)));
    }
  // Only now is it certain that no node on another machine has these files.
  for (const auto& place : places)
    for (const auto number : place.files)
      if (number >= count && ::unlinkat(place.lock.get(), file_name(number).c_str(), 0) != 0)
        return fail_errno(errc::io, "cannot shrink the pool in {}", quote(place.path.string()));
  std::vector<unique_fd> locks;
  locks.reserve(places.size());
  for (auto& place : places)
    locks.push_back(std::move(place.lock));
  return make_disk_medium(std::move(files), std::move(locks), direct_threads_of(settings));
}

backend disk_backend() {
  return tier_backend(disk_type("disk", 50, "auto"));
}

backend gds_backend() {
  return gds_backend_named("gds");
}

backend gds_threads_backend() {
  return gds_backend_named("gds_mt");
}

} // namespace towpath::kv::disk
