#include <towpath/kv/client/page_copy.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/paged_copy.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/os/thread_pool.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/core/units.hpp>
#include <towpath/kv/client/call_gpus.hpp>
#include <towpath/kv/client/page_overlap.hpp>

namespace towpath::kv {
namespace {

constexpr std::uint64_t batch_bytes = 16 * mib;

struct page_copy {
  kv_tensors from;
  kv_tensors to;
  block_geometry::binding from_places;
  block_geometry::binding to_places;
  copy_kernels kernels;
  std::shared_ptr<const call_gpus> gpus;

  result<transfer_report> operator()(const transfer_request& request,
                                     const gpu::stop_check& stopped) const {
    if (gpus)
      TOWPATH_CHECK(gpus->source.wait_until_ready(stopped));
    for (std::size_t layer = 0; layer < to.layers().size() && !request.pages.empty(); ++layer) {
      if (stopped())
        return transfer_stopped();
      if (gpus)
        TOWPATH_CHECK(copy_with_gpu(layer));
      else
        copy_on_cpu(layer);
      if (request.on_stage)
        request.on_stage(layer);
    }
    return transfer_report{.current = request.pages.size()};
  }

  void copy_on_cpu(std::size_t index) const {
    const auto& source = from.layers()[index];
    const auto& destination = to.layers()[index];
    const auto count = to_places.pages.size();
    const auto plan = plan_copy(kernels, 2 * source.keys.select(0, 0)->bytes() * count);
    parallel_for(count, plan.threads, [&](std::size_t at) {
      for (const auto half : {&kv_layer::keys, &kv_layer::values})
        if (!(source.*half).shape.empty() && (source.*half).elements() != 0)
          run_strided_copy(*(destination.*half).select(0, to_places.pages[at]),
                           *(source.*half).select(0, from_places.pages[at]), {plan.kernel, 1});
    });
  }

  /// One layer's groups, end to end.
  static packed_layout layer_of(const block_geometry::binding& places, std::size_t index) {
    const auto first = places.layout->groups.begin();
    packed_layout layer{{first + (index == 0 ? 0 : places.layer_ends[index - 1]),
                         first + places.layer_ends[index]}};
    for (auto& group : layer.groups) {
      group.first_checksum = std::exchange(layer.checksums, layer.checksums + group.tiles);
      group.packed_offset = layer.record_bytes;
      layer.record_bytes += group.tiles * group.tile_bytes();
    }
    return layer;
  }

  /// Through records, which lie on the GPU if it has both pools.
  status copy_with_gpu(std::size_t index) const {
    const auto from_layer = layer_of(from_places, index);
    const auto to_layer = layer_of(to_places, index);
    const auto size = to_layer.record_bytes;
    const auto batch = std::max<std::uint64_t>(batch_bytes / size, 1);
    const auto total = to_places.pages.size();
    TOWPATH_TRY(owner, (gpus->source ? gpus->source : gpus->tensors).way->take_lane());
    auto& memory = gpus->source.way == gpus->tensors.way ? owner->scratch : owner->staging;
    TOWPATH_TRY(buffer, memory.of_size(std::min(batch, total) * size));
    for (std::size_t first = 0; first < total; first += batch) {
      packed_records records;
      for (std::uint32_t at = 0; at < std::min(batch, total - first); ++at) {
        records.first_span.push_back(at);
        records.spans.emplace_back(gpu::pointer_to(buffer + at * size), size);
      }
      const auto count = records.spans.size();
      TOWPATH_CHECK(move(gpus->source, copy_direction::pack, from_layer,
                         std::span{from_places.pages}.subspan(first, count), records));
      TOWPATH_CHECK(move(gpus->tensors, copy_direction::unpack, to_layer,
                         std::span{to_places.pages}.subspan(first, count), records));
    }
    return {};
  }

  status move(const gpu::access& side, copy_direction direction, const packed_layout& layout,
              std::span<const std::int64_t> pages, const packed_records& records) const {
    if (!side) {
      packed_copy(direction, layout, pages, records, kernels, {});
      return {};
    }
    TOWPATH_TRY(mine, side.way->take_lane());
    TOWPATH_CHECK(
        gpu::paged_copy(*mine, direction, layout, pages, records, kernels, {.checksums = false}));
    return {};
  }
};

} // namespace

result<std::shared_ptr<transfer_request>> plan_page_copy(const block_geometry& geometry,
                                                         const kv_call& call) {
  const auto blocks = call.tensors.pages() ? call.tensors.pages()->size() : 0;
  TOWPATH_TRY(from, geometry.bind(call.source, blocks, copy_direction::pack));
  if (call.gpus) {
    // A store's layout leaves out the heads that another rank stores, and a load's has them all.
    TOWPATH_TRY(all_heads, geometry.bind(call.source, 0, copy_direction::unpack));
    from.layout = all_heads.layout;
    from.layer_ends = all_heads.layer_ends;
  }
  TOWPATH_TRY(to, geometry.bind(call.tensors, blocks, copy_direction::unpack));
  const scoped_backend chosen{call.backends};
  TOWPATH_TRY(kernels, select_copy_kernels());
  const auto& source = call.source.layers()[0].keys;
  const auto& destination = call.tensors.layers()[0].keys;
  if (source.shape.size() != 4 || destination.shape.size() != 4)
    return fail(errc::invalid_argument, "a copy needs paged tensors on both sides");
  TOWPATH_CHECK(check_pages_apart(call.source, from.pages, call.tensors, to.pages));

  auto request = std::make_shared<transfer_request>();
  request->pages = to.pages;
  request->on_stage = call.on_layer;
  request->gpu = call.gpus ? call.gpus->tensors : gpu::access{};
  request->local_work = page_copy{call.source, call.tensors, from, to, kernels, call.gpus};
  return request;
}

} // namespace towpath::kv
