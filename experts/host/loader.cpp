#include <towpath/experts/host/loader.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/text.hpp>
#include <towpath/experts/host/gpu_engine.hpp>
#include <towpath/experts/limits.hpp>
#include <towpath/experts/weights/packing.hpp>

#include <algorithm>
#include <numeric>

namespace towpath::detail::experts {
namespace {

// Each has a few MiB of buffers.
constexpr unsigned max_loading_threads = 8;
constexpr auto progress_interval = std::chrono::seconds{2};
constexpr std::uint32_t max_threads = 1024;

using number_range = std::pair<std::uint64_t, std::uint64_t>;

result<std::vector<number_range>> parse_ranges(std::string_view what, std::string_view text) {
  std::vector<number_range> ranges;
  if (text.empty() || text == "none")
    return ranges;
  for (const auto& part : split(text, ',')) {
    const auto dash = part.find('-');
    const auto first = parse_count(trim(part.substr(0, dash)), 0, max_experts);
    const auto last = parse_count(trim(part.substr(dash + 1)), first ? *first : 0, max_experts);
    if (!first || !last)
      return fail(errc::invalid_argument, "{} is no list of {} like 0-11,20", quote(text), what);
    ranges.emplace_back(*first, *last);
  }
  return ranges;
}

/// A range of layers may take in dense ones, but must lie within the model and have some experts.
result<std::vector<std::uint32_t>> pick(std::string_view what, const std::string& text,
                                        const std::vector<std::uint32_t>& all) {
  TOWPATH_TRY(ranges, parse_ranges(what, text));
  std::set<std::uint32_t> chosen;
  for (const auto& [first, last] : ranges) {
    const auto begin = std::ranges::lower_bound(all, first);
    const auto end = std::ranges::upper_bound(all, last);
    if (last > all.back() || begin == end)
      return fail(errc::invalid_argument, "{} is not among the model's {}, which are from {} to {}",
                  last, what, all.front(), all.back());
    chosen.insert(begin, end);
  }
  return text.empty() ? all : std::vector(chosen.begin(), chosen.end());
}

result<std::optional<weight_format>> parse_quantisation(const std::string& name) {
  for (const auto format : {weight_format::int8, weight_format::int4})
    if (lower_case(name) == to_string(format))
      return std::optional{format};
  if (!name.empty() && name != "none")
    return fail(errc::invalid_argument, "{} is not int8, int4 or none", quote(name));
  return std::optional<weight_format>{};
}

} // namespace

status check_settings(const expert_settings& settings) {
  if (settings.checkpoint.find('\0') != std::string::npos)
    return fail(errc::invalid_argument, "the path {} has a NUL in it", quote(settings.checkpoint));
  if (settings.threads > max_threads)
    return fail(errc::invalid_argument, "{} threads are over the limit of {}", settings.threads,
                max_threads);
  if (settings.replicas == 0 || settings.replicas > max_replicas)
    return fail(errc::invalid_argument, "the replicas must be from 1 to {}", max_replicas);
  if (settings.memory != 0 && !(settings.selection.layers + settings.selection.ids).empty())
    return fail(
        errc::invalid_argument,
        "with experts_memory the cluster picks the experts, so no layers or ids can be given");
  TOWPATH_CHECK(parse_ranges("layers", settings.selection.layers));
  TOWPATH_CHECK(parse_ranges("expert ids", settings.selection.ids));
  TOWPATH_CHECK(parse_quantisation(settings.quantize));
  if (!settings.kernel.empty())
    TOWPATH_CHECK(select_kernel(std::nullopt, settings.kernel));
  return {};
}

result<hosted_model> hosted_model::open(const expert_settings& settings,
                                        const file_opener& open_file) {
  TOWPATH_TRY(quantised, parse_quantisation(settings.quantize));
  TOWPATH_TRY(source, checkpoint::open(open_file, quantised));
  if (const auto& whole = source->is_whole(); !whole && settings.memory != 0)
    return about("with experts_memory a host may be given any expert, so it needs all files",
                 whole.error());
  TOWPATH_TRY(kernel, select_kernel(*source->formats().begin(), settings.kernel));
  std::vector<std::string> formats;
  for (const auto format : source->formats()) {
    TOWPATH_CHECK(select_kernel(format, kernel.name));
    formats.emplace_back(to_string(format));
  }
  const auto& config = source->config();
  return hosted_model{
      {settings.name.empty() ? model_name_at(settings.checkpoint) : settings.name,
       source->fingerprint(), config.hidden, config.experts_per_layer, config.layers},
      fmt::format("{}/{}/{}", kernel.name, kernel.functions.version, join(formats, "+")),
      kernel.functions,
      source};
}

result<std::vector<expert_id>> hosted_model::choose(const expert_selection& selection) const {
  return choose_experts(identity, selection);
}

result<std::vector<expert_id>> choose_experts(const model_identity& identity,
                                              const expert_selection& selection) {
  std::vector<std::uint32_t> all(identity.experts_per_layer);
  std::iota(all.begin(), all.end(), 0U);
  TOWPATH_TRY(layers, pick("layers with experts", selection.layers, identity.layers));
  TOWPATH_TRY(indices, pick("expert ids", selection.ids, all));
  std::vector<expert_id> ids;
  for (const auto layer : layers)
    for (const auto index : indices)
      ids.push_back({layer, index});
  return ids;
}

result<expert_map> hosted_model::load(std::span<const expert_id> ids,
                                      const std::atomic<bool>& stopped) const {
  std::uint64_t bytes = 0;
  for (const auto id : ids) {
    TOWPATH_TRY(shape, source->shape_of(id));
    bytes += shape.bytes();
  }
  if (!kernel.on_gpu)
    TOWPATH_CHECK(check_memory(bytes, fmt::format("hosting {} more experts", ids.size())));
  // Mappings that lie side by side before any is touched get huge pages across their ends too.
  std::vector<std::shared_ptr<expert>> blanks(ids.size());
  for (std::size_t at = 0; !kernel.on_gpu && at < ids.size(); ++at) {
    TOWPATH_TRY(blank, expert::create(*source->shape_of(ids[at])));
    blanks[at] = std::move(blank);
  }
  expert_map loaded;
  std::uint64_t loaded_bytes = 0;
  std::mutex mutex;
  auto next_report = steady_clock::now();
  const auto load_one = [&](std::size_t at) -> status {
    if (stopped)
      return fail(errc::cancelled, "the host is stopping");
    TOWPATH_TRY(weights, source->load(ids[at], std::move(blanks[at])));
    if (kernel.on_gpu) {
      TOWPATH_TRY(moved, move_to_gpu(source->shape(), *weights));
      weights = moved;
    }
    const std::lock_guard lock{mutex};
    loaded.emplace(ids[at], weights);
    loaded_bytes += weights->bytes;
    if (const auto now = steady_clock::now(); now >= next_report || loaded.size() == ids.size()) {
      next_report = now + progress_interval;
      log(log_level::info, "loaded {} of {} experts ({}) for {}", loaded.size(), ids.size(),
          format_size(loaded_bytes), numerics);
    }
    return {};
  };
  TOWPATH_CHECK(
      thread_pool{std::min(usable_cores(), max_loading_threads)}.try_each(ids.size(), load_one));
  return loaded;
}

} // namespace towpath::detail::experts
