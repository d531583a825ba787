#include <towpath/kv/client/node_transfers.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/paged_copy.hpp>
#include <towpath/kv/client/call_gpus.hpp>
#include <towpath/kv/key_contents.hpp>
#include <towpath/kv/tiers/disk/direct_read.hpp>

#include <algorithm>

namespace towpath::kv {

status tensor_binder::bind(node_operation& work, const block_geometry& geometry) {
  auto& last = work.writes() ? stored_ : loaded_;
  const auto group = work.keys.internals().group;
  const bool is_known = last.binding.checked_pages && last.group == group &&
                        last.tensors.layers().data() == work.tensors.layers().data();
  TOWPATH_TRY(binding, is_known ? last.binding.at(work.tensors, work.keys.size(), work.direction())
                                : geometry.bind(work.tensors, work.keys.size(), work.direction()));
  if (!is_known)
    last = {group, work.tensors, binding};
  const scoped_backend chosen{work.backends};
  TOWPATH_TRY(kernels, select_copy_kernels());
  work.binding = std::move(binding);
  work.kernels = kernels;
  // Ranks would each read all of a block, where the node reads it once for all of them.
  work.reads_files = work.verb == kv_verb::load && work.gpus && work.gpus->tensors &&
                     geometry.rank().world_size == 1 && gpu::hashes_on_gpu(*work.binding.layout);
  return {};
}

std::shared_ptr<transfer_request> make_transfer(const node_operation& work) {
  const auto& grant = *work.granted;
  auto transfer = std::make_shared<transfer_request>();
  transfer->direction = work.writes() ? transfer_direction::write : transfer_direction::read;
  transfer->remote = grant.locations;
  transfer->layout = work.binding.layout;
  transfer->kernels = work.kernels;
  transfer->gpu = work.gpus ? work.gpus->tensors : gpu::access{};
  transfer->pages.reserve(grant.blocks);
  for (std::size_t at = 0; at < grant.blocks; ++at)
    transfer->pages.push_back(
        work.binding.pages[work.offset + (work.writes() ? grant.leased[at] : at)]);
  if (grant.is_in_files()) {
    transfer->local_work = std::bind_front(disk::read_directly, grant.files);
  } else if (work.on_layer && !work.another_round) {
    transfer->stage_ends = work.binding.layer_ends;
    transfer->on_stage = work.on_layer;
  }
  return transfer;
}

std::vector<std::uint32_t> damaged_blocks(const node_operation& work,
                                          const transfer_report& report) {
  const auto width = work.binding.layout->checksums;
  const auto& expected = work.granted->checksums;
  std::vector<std::uint32_t> wrong;
  for (std::uint32_t block = 0; block < report.current; ++block) {
    const auto first = static_cast<std::ptrdiff_t>(std::size_t{block} * width);
    if (!std::equal(
            expected.begin() + first, expected.begin() + first + width,
            report.checksums.begin() + first,
            [](std::uint64_t sealed, std::uint64_t found) { return sealed == seal(found); }))
      wrong.push_back(block);
  }
  return wrong;
}

} // namespace towpath::kv
