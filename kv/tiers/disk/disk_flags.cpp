#include <towpath/kv/tiers/disk/disk_flags.hpp>

#include <towpath/core/setting_values.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/kv/tiers/disk/disk_tier.hpp>

namespace towpath::kv::disk {
namespace {

result<std::string> parse_word(std::string_view text) {
  return lower_case(trim(text));
}

status set_directories(disk_settings& into, const std::vector<std::string>& items) {
  into.directories = items;
  return {};
}

status expand(const disk_settings& given, std::vector<tier_settings>& tiers) {
  if (given.wait < duration::zero() || given.wait > std::chrono::hours{24})
    return fail(errc::invalid_argument, "disk_wait cannot be negative, nor over 24h");
  TOWPATH_CHECK(check_settings(given));
  if (given.directories.empty())
    return {};
  tiers.push_back({"disk",
                   given.size,
                   {{"io", given.io},
                    {"io_uring", given.io_uring ? "true" : "false"},
                    {"direct", given.direct ? "true" : "false"}},
                   given.wait,
                   given.only_reused});
  add_list(tiers.back().settings, "path", given.directories);
  return {};
}

void assume_the_rest(disk_settings& so_far) {
  if (so_far.directories.empty() || so_far.size == 0)
    so_far.size = so_far.directories.empty() ? 0 : gib;
}

} // namespace

short_form<disk_settings> flags() {
  return {
      .settings =
          {
              {"disk", "DIR", "A directory for the disk tier; repeat it for several", nullptr,
               set_directories},
              {"disk_size", "SIZE",
               "The most that the disk tier takes, in all directories together",
               set_member<parse_size, &disk_settings::size>},
              {"disk_filter", "BOOL", "Keep blocks that were seen only once off the disk (false)",
               set_member<parse_switch, &disk_settings::only_reused>},
              {"disk_wait", "TIME",
               "The longest that stores wait for a disk that has stalled (500ms)",
               set_member<parse_duration, &disk_settings::wait>},
              {"disk_io_uring", "BOOL", "Use io_uring where the system has it (true)",
               set_member<parse_switch, &disk_settings::io_uring>},
              {"disk_direct", "BOOL", "Use O_DIRECT where the file system has it (true)",
               set_member<parse_switch, &disk_settings::direct>},
              {"disk_io", "NAME",
               "auto, or gds or gds_mt for GPUDirect Storage on one thread or several",
               set_member<parse_word, &disk_settings::io>},
          },
      .expand = expand,
      .assume_the_rest = assume_the_rest};
}

} // namespace towpath::kv::disk
