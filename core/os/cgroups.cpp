#include <towpath/core/os/cgroups.hpp>

#include <towpath/core/text.hpp>

#include <algorithm>
#include <fstream>

namespace towpath {
namespace {

struct cgroup_mount {
  /// The cgroup that is seen at `folder`. A container often sees only its own.
  std::string root;
  std::string folder;

  bool operator==(const cgroup_mount&) const = default;
};

bool lists(std::string_view list, const std::string& word) {
  return std::ranges::count(split(list, ','), word) != 0;
}

/// The kernel writes blanks and backslashes in octal, and systemd's names are full of the latter.
std::string unescape(std::string text) {
  for (auto at = text.find('\\'); at != std::string::npos && at + 3 < text.size();
       at = text.find('\\', at + 1))
    text.replace(at, 4, 1,
                 static_cast<char>(std::strtol(text.substr(at + 1, 3).c_str(), nullptr, 8)));
  return text;
}

/// Where a hierarchy is mounted, and its usual place. An empty `controller` is version 2's.
std::vector<cgroup_mount> mounts_of(const std::string& controller) {
  std::vector<cgroup_mount> mounts{
      {"/", controller.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/" + controller}};
  std::ifstream file{"/proc/self/mountinfo"};
  for (std::string line; std::getline(file, line);) {
    const auto mark = line.find(controller.empty() ? " - cgroup2 " : " - cgroup ");
    if (mark == std::string::npos)
      continue;
    const auto fields = split(line, ' ');
    if (fields.size() < 5 || !(controller.empty() || lists(fields.back(), controller)))
      continue;
    if (const cgroup_mount found{unescape(fields[3]), unescape(fields[4])}; found != mounts[0])
      mounts.push_back(found);
  }
  return mounts;
}

void add_folders(const cgroup_mount& mount, const std::string& own, std::vector<std::string>& all) {
  const auto root = mount.root == "/" ? "" : mount.root;
  if (!(own + '/').starts_with(root + '/'))
    return;
  for (auto path = own.substr(root.size()); path.size() > 1; path.resize(path.rfind('/')))
    all.push_back(mount.folder + path);
  all.push_back(mount.folder);
}

} // namespace

std::vector<std::string> cgroup_folders(const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file{"/proc/self/cgroup"};
  // A line is NUMBER:CONTROLLERS:PATH.
  for (std::string line; std::getline(file, line);) {
    const auto start = line.find(':') + 1;
    const auto end = line.find(":/", start);
    if (end == std::string::npos ||
        (end != start && !lists(line.substr(start, end - start), controller)))
      continue;
    for (const auto& mount : mounts_of(end == start ? "" : controller))
      add_folders(mount, line.substr(end + 1), folders);
  }
  return folders;
}

} // namespace towpath
