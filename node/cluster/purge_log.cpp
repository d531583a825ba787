#include <towpath/node/cluster/purge_log.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>
#include <fstream>

#include <fcntl.h>

namespace towpath {
namespace {

constexpr std::uint32_t magic = 0x67705754; // "TWpg"
constexpr std::uint32_t format_version = 1;

// The log is one value in etcd, which takes 1.5 MiB.
constexpr std::size_t max_records = 4096;
constexpr std::size_t max_name_bytes = 512 * kib;

bool covers(const purge_record& wide, const purge_record& narrow) {
  const auto& [model, tenant] = wide.filter;
  return wide.made_at >= narrow.made_at && (!model || model == narrow.filter.model) &&
         (!tenant || tenant == narrow.filter.tenant);
}

std::vector<std::string> as_list(const std::optional<std::string>& name) {
  return name ? std::vector{*name} : std::vector<std::string>{};
}

std::optional<std::string> from_list(const std::vector<std::string>& names) {
  return names.empty() ? std::nullopt : std::optional{names[0]};
}

} // namespace

bool purge_log::add(const purge_record& fresh) {
  if (std::ranges::any_of(records_, [&](const auto& each) { return covers(each, fresh); }))
    return false;
  std::erase_if(records_, [&](const auto& each) { return covers(fresh, each); });
  records_.insert(std::ranges::upper_bound(records_, fresh.made_at, {}, &purge_record::made_at),
                  fresh);
  return true;
}

std::vector<purge_record> purge_log::merge(std::span<const purge_record> purges) {
  std::vector<purge_record> fresh;
  for (const auto& each : purges)
    if (add(each))
      fresh.push_back(each);
  std::size_t bytes = 0;
  for (auto at = records_.size(); at-- > 0;) {
    const auto& [model, tenant] = records_[at].filter;
    bytes += model.value_or("").size() + tenant.value_or("").size();
    if (bytes > max_name_bytes || records_.size() - at >= max_records) {
      add({{}, records_[at].made_at});
      break;
    }
  }
  return fresh;
}

byte_buffer purge_log::encode() const {
  wire_writer write;
  write(magic, format_version, static_cast<std::uint32_t>(records_.size()));
  for (const auto& [filter, made_at] : records_)
    write(made_at.time_since_epoch().count(), as_list(filter.model), as_list(filter.tenant));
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
  for (; count != 0 && read.ok(); --count) {
    std::int64_t made_at = 0;
    std::vector<std::string> model;
    std::vector<std::string> tenant;
    read(made_at, model, tenant);
    found.records_.push_back(
        {{from_list(model), from_list(tenant)}, wall_time{std::chrono::milliseconds{made_at}}});
  }
  std::uint64_t checksum = 0;
  read(checksum);
  if (!read.complete() || checksum != checksum_of(bytes.first(bytes.size() - sizeof checksum)))
    return fail(errc::io, "the list of purges is damaged");
  return found;
}

result<purge_log> purge_log::load(const std::string& path) {
  std::ifstream file{path, std::ios::binary};
  std::string text(2 * mib, '\0');
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  auto found = decode(std::as_bytes(std::span{text}));
  if (found || found.error().code == errc::protocol)
    return found ? found : about(path, found.error());
  log(log_level::warning, "{}: {}", path, found.error().message);
  return purge_log{};
}

status purge_log::save(const std::string& path) const {
  const auto bytes = encode();
  const auto draft = path + ".new";
  const unique_fd file{
      ::open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600)};
  if (!file || ::write(file.get(), bytes.data(), bytes.size()) != std::ssize(bytes) ||
      ::fsync(file.get()) != 0 || ::rename(draft.c_str(), path.c_str()) != 0)
    return fail_errno(errc::io, "cannot write {}", path);
  return {};
}

} // namespace towpath
