#include <towpath/kv/page_copy.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/thread_pool.hpp>

#include <set>

namespace towpath::kv {
namespace {

struct page_copy {
  kv_tensors from;
  kv_tensors to;
  std::vector<std::int64_t> from_pages;
  std::vector<std::int64_t> to_pages;
  copy_kernels kernels;

  void copy_layer(std::size_t index) const {
    const auto& source = from.layers()[index];
    const auto& destination = to.layers()[index];
    const auto plan = plan_copy(kernels, 2 * source.keys.select(0, 0)->bytes() * to_pages.size());
    parallel_for(to_pages.size(), plan.threads, [&](std::size_t at) {
      for (const auto half : {&kv_layer::keys, &kv_layer::values})
        if (!(source.*half).shape.empty() && (source.*half).elements() != 0)
          run_strided_copy(*(destination.*half).select(0, to_pages[at]),
                           *(source.*half).select(0, from_pages[at]), {plan.kernel, 1});
    });
  }
};

} // namespace

result<std::shared_ptr<transfer_request>> plan_page_copy(const block_geometry& geometry,
                                                         const kv_call& call) {
  const auto blocks = call.tensors.pages() ? call.tensors.pages()->size() : 0;
  TOWPATH_TRY(from, geometry.bind(call.source, blocks, copy_direction::pack));
  TOWPATH_TRY(to, geometry.bind(call.tensors, blocks, copy_direction::unpack));
  const scoped_backend chosen{call.backends};
  TOWPATH_CHECK(select_copy_kernels(from.device));
  TOWPATH_TRY(kernels, select_copy_kernels(to.device));
  const auto& source = call.source.layers()[0].keys;
  const auto& destination = call.tensors.layers()[0].keys;
  if (source.shape.size() != 4 || destination.shape.size() != 4)
    return fail(errc::invalid_argument, "a copy needs paged tensors on both sides");
  if (source.data == destination.data) {
    const std::set read(from.pages.begin(), from.pages.end());
    for (const auto page : to.pages)
      if (read.contains(page))
        return fail(errc::invalid_argument, "block {} is both a source and a destination", page);
  }

  auto request = std::make_shared<transfer_request>();
  request->pages = to.pages;
  request->on_stage = call.on_layer;
  request->stage_ends.resize(blocks == 0 ? 0 : call.source.layers().size());
  request->local_stage = [job = page_copy{call.source, call.tensors, from.pages, to.pages,
                                          kernels}](std::size_t layer) { job.copy_layer(layer); };
  return request;
}

} // namespace towpath::kv
