#include <towpath/kv/tiers/disk/direct_read.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/paged_copy.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/os/mapping.hpp>
#include <towpath/core/os/thread_pool.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/core/units.hpp>
#include <towpath/kv/tiers/disk/gds_file.hpp>
#include <towpath/kv/tiers/disk/kept_files.hpp>

#include <algorithm>

namespace towpath::kv::disk {
namespace {

constexpr std::uint64_t batch_bytes = 32 * mib;

struct file_read {
  std::uint32_t file;
  file_operation operation;
};

/// Takes a block's runs off the front of `runs`. They must fill `into` exactly.
status add_reads(const file_locations::block& block, std::size_t files,
                 std::span<const page_run>& runs, std::span<std::byte> into,
                 std::vector<file_read>& reads) {
  const auto malformed = fail(errc::protocol, "a block's place on disk is malformed");
  if (block.file >= files || block.runs > runs.size())
    return malformed;
  for (const auto& [first, count] : runs.first(block.runs)) {
    if (count * page_size > into.size())
      return malformed;
    reads.push_back({block.file, {first * page_size, into.first(count * page_size)}});
    into = into.subspan(count * page_size);
  }
  runs = runs.subspan(block.runs);
  return into.empty() ? status{} : malformed;
}

} // namespace

result<transfer_report> read_directly(const file_locations& places, const transfer_request& request,
                                      const gpu::stop_check& stopped) {
  auto& way = *request.gpu.way;
  std::vector<std::shared_ptr<gpu::direct_file>> files;
  for (const auto& path : places.paths) {
    TOWPATH_TRY(file, open_kept_file(way, path));
    files.push_back(std::move(file));
  }
  const auto size = round_up(request.layout->record_bytes, page_size);
  const auto total = places.blocks.size();
  const auto batch = std::clamp<std::uint64_t>(batch_bytes / size, 1, total);
  TOWPATH_TRY(mine, way.take_lane());
  TOWPATH_TRY(buffer, mine->file_scratch.of_size(batch * size));
  transfer_report report{.current = total};
  std::span runs{places.runs};
  for (std::size_t first = 0; first < total; first += batch) {
    packed_records records;
    std::vector<file_read> reads;
    for (std::uint32_t at = 0; at < std::min(batch, total - first); ++at) {
      records.first_span.push_back(at);
      records.spans.emplace_back(gpu::pointer_to(buffer + at * size), size);
      TOWPATH_CHECK(
          add_reads(places.blocks[first + at], files.size(), runs, records.spans.back(), reads));
    }
    parallel_for(reads.size(), places.threads, [&](std::size_t at) {
      auto& [file, operation] = reads[at];
      if (!stopped())
        operation.failure = run_directly(*files[file], file_direction::read, operation);
    });
    if (stopped())
      return transfer_stopped();
    for (const auto& [file, operation] : reads)
      if (operation.failure != 0)
        return fail(errc::io, "cannot read {}: {}", quote(places.paths[file]),
                    describe_errno(operation.failure));
    TOWPATH_TRY(checksums,
                gpu::paged_copy(*mine, copy_direction::unpack, *request.layout,
                                std::span{request.pages}.subspan(first, records.spans.size()),
                                records, request.kernels));
    report.checksums.insert(report.checksums.end(), checksums.begin(), checksums.end());
  }
  return report;
}

} // namespace towpath::kv::disk
