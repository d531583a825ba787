#include <towpath/experts/checkpoint/digest.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/os/thread_pool.hpp>
#include <towpath/core/text.hpp>
#include <towpath/experts/checkpoint/checkpoint.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

constexpr unsigned max_reading_threads = 8;

} // namespace

result<catalogue> digest_checkpoint(const std::string& location, std::string_view config_changes,
                                    std::uint64_t max_bytes, std::span<const expert_id> also,
                                    const std::function<bool()>& interrupted) {
  if (location.empty() || location.find('\0') != std::string::npos)
    return fail(errc::invalid_argument, "the checkpoint {} is no path", quote(location));
  auto described = checkpoint::describe(files_in(location), config_changes);
  if (!described)
    return about("no host can serve " + printable(location), described.error());
  auto opened = checkpoint::open(std::move(*described), std::nullopt);
  if (opened && !(*opened)->is_whole())
    opened = error{(*opened)->is_whole().error()};
  if (!opened)
    return fail(errc::not_implemented, "the hosts' experts cannot be compared with those of {}: {}",
                printable(location), opened.error().message);
  const auto& source = **opened;
  const auto& config = source.config();
  const auto per_layer = config.experts_per_layer;
  catalogue own{{location, source.fingerprint(), config.hidden, per_layer, config.layers}};
  own.outline = source.outline();
  const std::uint64_t total = config.layers.size() * per_layer;
  const auto count = std::clamp<std::uint64_t>(max_bytes / source.shape().bytes(), 1, total);
  for (std::uint64_t at = 0; at < count; ++at) {
    const auto number = at * total / count;
    own.experts.push_back(
        {{config.layers[number / per_layer], static_cast<std::uint32_t>(number % per_layer)}});
  }
  for (const auto id : also)
    if (source.shape_of(id) && std::ranges::count(own.experts, id, &held_expert::id) == 0)
      own.experts.push_back({id});
  thread_pool readers{std::min(usable_cores(), max_reading_threads)};
  // In rounds, since only the caller's thread may ask whether to stop.
  for (std::span rest{own.experts}; !rest.empty();) {
    if (interrupted && interrupted())
      return fail(errc::cancelled, "the call was interrupted");
    const auto round = rest.first(std::min<std::size_t>(rest.size(), readers.threads()));
    TOWPATH_CHECK(readers.try_each(round.size(), [&](std::size_t at) -> status {
      TOWPATH_TRY(fingerprint, source.fingerprint_of(round[at].id));
      round[at].fingerprint = fingerprint;
      return {};
    }));
    rest = rest.subspan(round.size());
  }
  return own;
}

} // namespace towpath::detail::experts
