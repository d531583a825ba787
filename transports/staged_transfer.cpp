#include <towpath/transports/staged_transfer.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/thread_pool.hpp>

#include <algorithm>
#include <cstring>

namespace towpath {
namespace {

// Each share takes a lane of the GPU, with its buffers, for as long as the process lives.
constexpr std::uint64_t max_shares = 4;
constexpr std::uint64_t min_share_bytes = 4 * mib;

status copy_ranges(const arena& memory, transfer_direction direction,
                   std::span<const remote_range> ranges, std::span<std::byte> local) {
  for (const auto& [part, offset, size] : ranges) {
    if (part == arena_part::guards) {
      const auto value = memory.generation(static_cast<std::uint32_t>(offset / size));
      std::memcpy(local.data(), &value, size);
    } else if (direction == transfer_direction::write) {
      std::memcpy(memory.bytes().data() + offset, local.data(), size);
    } else {
      std::memcpy(local.data(), memory.bytes().data() + offset, size);
    }
    local = local.subspan(size);
  }
  return {};
}

/// Makes `share` the request for the records from `begin` up to `end`.
void fill_share(transfer_request& share, const transfer_request& whole, std::size_t begin,
                std::size_t end) {
  share.direction = whole.direction;
  share.layout = whole.layout;
  share.kernels = whole.kernels;
  share.gpu = whole.gpu;
  share.stage_ends = whole.stage_ends;
  share.remote.owner = whole.remote.owner;
  auto extents = whole.remote.extents.begin();
  for (std::size_t at = 0; at < end; ++at) {
    const auto& place = whole.remote.locations[at];
    if (at >= begin) {
      share.pages.push_back(whole.pages[at]);
      share.remote.locations.push_back(place);
      share.remote.extents.insert(share.remote.extents.end(), extents, extents + place.extents);
    }
    extents += place.extents;
  }
}

} // namespace

result<std::vector<std::uint64_t>>
staged_transfer(const arena& memory, const transfer_request& request,
                const std::function<void(std::size_t stage)>& on_stage,
                const std::function<bool()>& stopped) {
  const auto records = request.pages.size();
  const auto shares = std::max<std::uint64_t>(
      std::min({records * request.layout->record_bytes / min_share_bytes, records, max_shares}), 1);
  std::vector<result<transfer_report>> reports(shares, transfer_report{});
  std::mutex reporting;
  std::vector<std::size_t> stages_done(shares);
  std::size_t reported = 0;
  parallel_for(shares, max_shares, [&](std::size_t index) {
    transfer_request share;
    fill_share(share, request, records * index / shares, records * (index + 1) / shares);
    share.on_stage = [&](std::size_t stage) {
      const std::lock_guard lock{reporting};
      stages_done[index] = stage + 1;
      while (reported < std::ranges::min(stages_done))
        on_stage(reported++);
    };
    reports[index] = ranged_transfer(memory.shape(), share,
                                     std::bind_front(copy_ranges, std::cref(memory)), stopped);
  });
  std::vector<std::uint64_t> checksums;
  for (const auto& each : reports) {
    TOWPATH_CHECK(each);
    checksums.insert(checksums.end(), each->checksums.begin(), each->checksums.end());
  }
  return checksums;
}

} // namespace towpath
