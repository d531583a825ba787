#include <towpath/relay/submitter.hpp>

#include <towpath/core/copy/overlap.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/os/memory_reserve.hpp>
#include <towpath/relay/environment.hpp>
#include <towpath/relay/protocol.hpp>

#include <set>

namespace towpath::detail::relay {
namespace {

/// The completion as an order carries it. It ends if the order is dropped unanswered, as when the
/// relay is closed or its actor has failed.
std::shared_ptr<relay_completion>
end_when_dropped(const std::shared_ptr<relay_completion>& completion) {
  return {completion.get(), [completion](relay_completion*) {
            if (!completion->reached(relay_step::ended))
              completion->end({error{errc::cancelled, "the relay is closed"}});
          }};
}

operation_facts facts_of(operation_id id, const std::string& request_id, operation_origin origin,
                         std::optional<duration> timeout) {
  return {id, request_id, origin, timeout.value_or(default_timeout), nullptr, timeout.has_value()};
}

class put_completion final : public relay_completion {
public:
  put_completion(std::weak_ptr<submitter> calls, operation_id id)
      : calls_(std::move(calls)), id_(id) {}

private:
  void on_awaited() override {
    if (const auto calls = calls_.lock(); calls && !is_watched_.exchange(true))
      calls->watch(id_);
  }

  std::weak_ptr<submitter> calls_;
  operation_id id_;
  std::atomic<bool> is_watched_{false};
};

status check_destinations(const relay_metadata& metadata,
                          const std::vector<tensor_view>& destinations) {
  if (destinations.size() != metadata.tensors.size())
    return fail(errc::invalid_argument, "the put has {} tensors, but {} destinations were given",
                metadata.tensors.size(), destinations.size());
  for (std::size_t index = 0; index < destinations.size(); ++index) {
    const auto& into = destinations[index];
    const auto& from = metadata.tensors[index];
    const bool one_is_flat = into.shape.size() == 1 || from.shape.size() == 1;
    if (into.type != from.type ||
        (into.shape != from.shape && !(one_is_flat && into.bytes() == from.bytes())))
      return fail(errc::invalid_argument, "cannot get {} {} into {} {}", to_string(from.type),
                  format_shape(from.shape), to_string(into.type), format_shape(into.shape));
  }
  return check_apart(destinations);
}

} // namespace

submitter::submitter(const environment& world, slot_ends slots, std::function<void(order&&)> post)
    : post_(std::move(post)),
      slots_(std::move(slots)), identity_{world.address, world.memory->id()},
      new_secret_(world.new_secret), gpu_(world.gpu), world_size_(world.world_size),
      checks_pages_(world.checks_pages) {}

template <class Order>
submission submitter::start(Order wanted) {
  auto& completion = wanted.facts.completion;
  submission made{wanted.facts.id, completion ? completion : std::make_shared<relay_completion>()};
  completion = end_when_dropped(made.completion);
  post_({std::move(wanted)});
  return made;
}

template <class Order>
submitter::completion_ptr submitter::ask(Order wanted) {
  auto completion = std::make_shared<relay_completion>();
  wanted.completion = end_when_dropped(completion);
  post_({std::move(wanted)});
  return completion;
}

result<submission> submitter::put(std::vector<tensor_view> tensors, const put_options& options,
                                  operation_origin origin) {
  TOWPATH_TRY(means, check_tensors(tensors, false));
  TOWPATH_CHECK(check_receivers(options));
  auto absent = find_absent(tensors);
  auto metadata = identity_;
  metadata.put = ++last_id_;
  metadata.secret = new_secret_(metadata.put);
  for (const auto& each : tensors)
    metadata.tensors.push_back({each.type, each.shape});
  put_order wanted{facts_of(metadata.put, options.request_id, origin, options.timeout),
                   metadata.secret,
                   std::move(tensors),
                   options.dst_ranks,
                   options.dst_ranks.empty() ? options.receivers : options.dst_ranks.size(),
                   options.stage,
                   means.kernels,
                   std::move(means.gpu),
                   std::move(absent),
                   options.keep_alive};
  submission made{metadata.put, std::make_shared<put_completion>(weak_from_this(), metadata.put),
                  std::move(metadata)};
  wanted.facts.completion = made.completion;
  if (slots_.sender->hold(wanted))
    made.completion->admit();
  else
    start(std::move(wanted));
  return made;
}

result<submission> submitter::get(const relay_metadata& metadata,
                                  std::vector<tensor_view> destinations, const get_options& options,
                                  operation_origin origin) {
  TOWPATH_TRY(means, check_tensors(destinations, true));
  TOWPATH_CHECK(check_destinations(metadata, destinations));
  bool may_stall = !options.waits_at_once && !find_absent(destinations).empty();
  if (!means.gpu && !may_stall && slots_.receiver->get(metadata, destinations, means.kernels)) {
    submission made{0, std::make_shared<relay_completion>()};
    made.completion->end({});
    return made;
  }
  if (options.waits_at_once)
    may_stall = !find_absent(destinations).empty();
  return start(get_order{facts_of(++last_id_, options.request_id, origin, options.timeout),
                         metadata, std::move(destinations), false, means.kernels,
                         std::move(means.gpu), may_stall});
}

result<submission> submitter::borrow(const relay_metadata& metadata, const get_options& options,
                                     operation_origin origin) {
  TOWPATH_CHECK(check_memory_reserve());
  return start(get_order{
      facts_of(++last_id_, options.request_id, origin, options.timeout), metadata, {}, true});
}

result<submission> submitter::allocate(dtype type, std::vector<std::int64_t> shape,
                                       duration timeout, operation_origin origin) {
  TOWPATH_CHECK(check_memory_reserve());
  TOWPATH_CHECK(tensor_view::contiguous(this, type, shape).validate());
  slots_.sender->note_order();
  return start(allocate_order{facts_of(++last_id_, {}, origin, timeout), {type, std::move(shape)}});
}

void submitter::set_timeout(operation_id id, duration timeout) {
  if (const retime_order wanted{id, timeout}; !slots_.sender->retime(wanted))
    post_({wanted});
}

void submitter::collect(operation_id id) {
  if (!slots_.sender->collect(id))
    watch(id);
}

submitter::completion_ptr submitter::cancel_actor(std::uint64_t actor,
                                                  std::optional<std::uint64_t> tag) {
  return ask(cancel_actor_order{actor, tag});
}

submitter::completion_ptr submitter::cleanup(std::string request_id) {
  return ask(cleanup_order{std::move(request_id)});
}

submitter::completion_ptr submitter::close(duration grace) {
  // This is never answered, so no later put is held.
  slots_.sender->note_order();
  slots_.receiver->close();
  return ask(close_order{grace});
}

submitter::completion_ptr submitter::report(relay_metadata about,
                                            std::shared_ptr<relay_report> into) {
  return ask(report_order{std::move(about), std::move(into)});
}

result<submitter::movers> submitter::check_tensors(const std::vector<tensor_view>& tensors,
                                                   bool written) const {
  if (tensors.size() > max_tensors)
    return fail(errc::invalid_argument, "{} tensors are over the limit of {} an operation",
                tensors.size(), max_tensors);
  TOWPATH_CHECK(check_memory_reserve());
  TOWPATH_TRY(kernels, select_copy_kernels());
  movers found{kernels};
  for (const auto& each : tensors) {
    TOWPATH_CHECK(written ? each.validate_writable() : each.validate());
    if (!found.gpu && gpu_ && gpu_->id() == each.device)
      found.gpu.way = gpu_;
    TOWPATH_CHECK(found.gpu.add(each));
  }
  return found;
}

page_ranges submitter::find_absent(const std::vector<tensor_view>& tensors) const {
  const auto is_in_pool = [this](const auto& each) { return slots_.sender->is_in_pool(each); };
  return checks_pages_ && !std::ranges::all_of(tensors, is_in_pool) ? absent_pages(tensors)
                                                                    : page_ranges{};
}

status submitter::check_receivers(const put_options& options) const {
  if (options.dst_ranks.empty() && options.receivers != 0)
    return {};
  const std::set ranks(options.dst_ranks.begin(), options.dst_ranks.end());
  if (options.receivers == 0 || ranks.size() != options.dst_ranks.size())
    return fail(errc::invalid_argument,
                "a put needs at least one receiver, and names each rank once");
  if (world_size_ != 0 && !ranks.empty() && *ranks.rbegin() >= world_size_)
    return fail(errc::invalid_argument, "dst_rank {} is not in a world of {}", *ranks.rbegin(),
                world_size_);
  return {};
}

} // namespace towpath::detail::relay
