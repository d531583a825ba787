#include <towpath/cli/replay/replayer.hpp>

#include <towpath/cli/pattern.hpp>
#include <towpath/cli/progress.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/mapping.hpp>
#include <towpath/core/os/resources.hpp>

#include <algorithm>

namespace towpath::cli {
namespace {

/// Stands in for an engine: one page for each block of the longest request.
class replayer {
public:
  replayer(std::uint64_t block_bytes, mapping pages, kv_tensors tensors)
      : block_bytes_(block_bytes), pages_(std::move(pages)), tensors_(std::move(tensors)) {}

  status run(kv_cache& cache, const trace_request& request, replay_totals& totals) {
    const auto& ids = request.ids;
    std::vector<std::string> names;
    names.reserve(ids.size());
    for (const auto id : ids)
      names.push_back(std::to_string(id));
    TOWPATH_TRY(keys, cache.engine_keys(names));
    spoil_leftovers(ids);

    const auto trips_before = cache.round_trips();
    TOWPATH_TRY(hits, cache.load(keys, tensors_));
    for (std::size_t at = 0; at < ids.size(); ++at) {
      const pattern expected{ids[at]};
      if (at < hits && expected.matches(page(at)))
        continue;
      totals.mismatches += at < hits ? 1 : 0;
      expected.fill(page(at));
    }
    TOWPATH_TRY(counts, cache.store(keys, tensors_));
    if (request.stop)
      cache.note_stop(keys, *request.stop);

    ++totals.requests;
    totals.blocks += ids.size();
    totals.hit_blocks += hits;
    totals.loaded_bytes += hits * block_bytes_;
    totals.stored_bytes += counts.stored * block_bytes_;
    totals.max_round_trips = std::max(totals.max_round_trips, cache.round_trips() - trips_before);
    return {};
  }

private:
  std::span<std::uint64_t> page(std::size_t at) const {
    return {reinterpret_cast<std::uint64_t*>(pages_.data() + at * block_bytes_),
            block_bytes_ / sizeof(std::uint64_t)};
  }

  /// A page that still has the right bytes from an earlier request would pass without being loaded.
  void spoil_leftovers(const trace_ids& ids) {
    for (std::size_t at = 0; at < std::min(ids.size(), in_pages_.size()); ++at)
      if (in_pages_[at] == ids[at])
        pattern{~ids[at]}.fill(page(at));
    in_pages_.resize(std::max(ids.size(), in_pages_.size()));
    std::ranges::copy(ids, in_pages_.begin());
  }

  std::uint64_t block_bytes_;
  mapping pages_;
  kv_tensors tensors_;
  trace_ids in_pages_;
};

} // namespace

kv_model replay_model(std::uint32_t bytes_per_token) {
  return {"towpath/replay", "1", dtype::u8, trace_block_tokens, {{1, bytes_per_token, 0}}};
}

result<replay_totals> run_requests(const std::vector<kv_cache*>& caches,
                                   const std::vector<trace_request>& requests) {
  const auto model = caches[0]->model();
  std::size_t longest = 0;
  for (const auto& request : requests)
    longest = std::max(longest, request.ids.size());
  TOWPATH_CHECK(check_memory(longest * model.block_bytes(), "the longest request"));
  TOWPATH_TRY(pages, mapping::anonymous(longest * model.block_bytes()));
  const std::vector layers{tensor_view::contiguous(
      pages.data(), model.type,
      {static_cast<std::int64_t>(longest), model.block_tokens, model.layers[0].key_size})};
  TOWPATH_TRY(tensors, kv_tensors::paged(layers, paged_layout::page_token_latent));

  replayer engine{model.block_bytes(), std::move(pages), tensors};
  replay_totals totals;
  progress_bar progress{"replay", requests.size()};
  const auto start = steady_clock::now();
  for (const auto& request : requests) {
    if (const auto ran = engine.run(*caches[totals.requests % caches.size()], request, totals);
        !ran)
      return about(fmt::format("request {}", totals.requests + 1), ran.error());
    progress.step();
  }
  totals.seconds = std::chrono::duration<double>{steady_clock::now() - start}.count();
  return totals;
}

} // namespace towpath::cli
