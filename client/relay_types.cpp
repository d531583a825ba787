#include <towpath/client/relay_types.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/random.hpp>
#include <towpath/relay/relay_stage.hpp>

#include <set>
#include <shared_mutex>

namespace towpath {
namespace {

using namespace detail::relay;

/// The running actors, until the relay is closed. Operations may outlive that.
class stage_holder {
public:
  explicit stage_holder(std::unique_ptr<relay_stage> stage) : stage_(std::move(stage)) {}

  /// Does nothing once closed.
  template <class Use>
  void with(Use use) {
    const std::shared_lock lock{mutex_};
    if (stage_)
      use(*stage_);
  }

  void post(relay_stage::order order) {
    with([&order](relay_stage& stage) { stage.post(std::move(order)); });
  }

  void destroy() {
    std::unique_lock lock{mutex_};
    const auto last = std::move(stage_);
    lock.unlock();
  }

private:
  std::shared_mutex mutex_;
  std::unique_ptr<relay_stage> stage_;
};

/// The completion as an order carries it. It ends if the order is dropped unanswered, as when the
/// relay is closed or its actor has failed.
std::shared_ptr<relay_completion>
end_when_dropped(const std::shared_ptr<relay_completion>& completion) {
  return {completion.get(), [completion](relay_completion*) {
            completion->end({error{errc::cancelled, "the relay is closed"}});
          }};
}

/// What moves an operation's tensors.
struct movers {
  copy_kernels kernels{};
  gpu::access gpu;
};

result<movers> check_tensors(const std::vector<tensor_view>& tensors, bool written) {
  if (tensors.size() > max_tensors)
    return fail(errc::invalid_argument, "{} tensors are over the limit of {} an operation",
                tensors.size(), max_tensors);
  TOWPATH_TRY(kernels, select_copy_kernels());
  movers found{kernels};
  for (const auto& each : tensors) {
    TOWPATH_CHECK(written ? each.validate_writable() : each.validate());
    TOWPATH_CHECK(found.gpu.add(each));
  }
  return found;
}

status check_destinations(const relay_metadata& metadata,
                          const std::vector<tensor_view>& destinations) {
  if (destinations.size() != metadata.tensors.size())
    return fail(errc::invalid_argument, "the put has {} tensors, but {} destinations were given",
                metadata.tensors.size(), destinations.size());
  for (std::size_t index = 0; index < destinations.size(); ++index) {
    const auto& into = destinations[index];
    const tensor_view from{.type = metadata.tensors[index].type,
                           .shape = metadata.tensors[index].shape};
    const bool one_is_flat = into.shape.size() == 1 || from.shape.size() == 1;
    if (into.type != from.type ||
        (into.shape != from.shape && !(one_is_flat && into.elements() == from.elements())))
      return fail(errc::invalid_argument, "cannot get {} {} into {} {}", to_string(from.type),
                  format_shape(from.shape), to_string(into.type), format_shape(into.shape));
  }
  return {};
}

class native_relay final : public relay {
public:
  native_relay(std::unique_ptr<relay_stage> stage, std::uint32_t world_size)
      : identity_(stage->identity()), world_size_(world_size),
        stage_(std::make_shared<stage_holder>(std::move(stage))) {}

  ~native_relay() override { native_relay::close({}); }

  relay_operation put_async(std::vector<tensor_view> tensors, const put_options& options) override {
    const auto means = check_tensors(tensors, false);
    if (const auto valid = means ? check_receivers(options) : means.error(); !valid)
      return failed_operation(valid.error());
    auto metadata = identity_;
    metadata.put = ++last_id_;
    metadata.secret = static_cast<std::uint64_t>(new_incarnation());
    for (const auto& each : tensors)
      metadata.tensors.push_back({each.type, each.shape});
    const auto receivers = options.dst_ranks.empty() ? options.receivers : options.dst_ranks.size();
    put_order order{{metadata.put, options.request_id},
                    metadata.secret,
                    std::move(tensors),
                    options.dst_ranks,
                    receivers,
                    options.stage,
                    means->kernels,
                    means->gpu};
    return start(std::move(order), options.timeout, std::move(metadata));
  }

  relay_operation get_async(const relay_metadata& metadata, std::vector<tensor_view> destinations,
                            const get_options& options) override {
    const auto means = check_tensors(destinations, true);
    if (const auto valid = means ? check_destinations(metadata, destinations) : means.error();
        !valid)
      return failed_operation(valid.error());
    return start(get_order{{++last_id_, options.request_id},
                           metadata,
                           std::move(destinations),
                           false,
                           means->kernels,
                           means->gpu},
                 options.timeout);
  }

  relay_operation borrow_async(const relay_metadata& metadata,
                               const get_options& options) override {
    return start(get_order{{++last_id_, options.request_id}, metadata, {}, true}, options.timeout);
  }

  relay_operation allocate_async(dtype type, std::vector<std::int64_t> shape,
                                 duration timeout) override {
    if (const auto valid = tensor_view::contiguous(this, type, shape).validate(); !valid)
      return failed_operation(valid.error());
    return start(allocate_order{{++last_id_}, {type, std::move(shape)}}, timeout);
  }

  void cleanup(const std::string& request_id) override {
    // Operations with no id belong to no request.
    if (!request_id.empty())
      drain(request_id, {});
  }

  void close(duration grace) override {
    drain(std::nullopt, grace);
    stage_->destroy();
  }

  result<relay_route> explain(const relay_metadata& metadata) override {
    result<relay_route> found = fail(
        errc::not_found, "this relay has no connection to {}; a get makes one", metadata.address);
    stage_->with([&](relay_stage& stage) {
      const auto way = stage.report(metadata).way;
      if (!way)
        return;
      found = relay_route{stage.paths()[way->path], stage.paths_left_out()};
      for (const auto& each : way->passed_over)
        found->reasons.push_back(each.message);
      if (!way->staged_because.empty())
        found->reasons.push_back("the sender stages: " + way->staged_because);
    });
    return found;
  }

  relay_stats stats() override {
    relay_report report;
    stage_->with([&report](relay_stage& stage) { report = stage.report({}); });
    return {report.pool_bytes, report.used_bytes, report.quarantined_bytes, report.operations};
  }

private:
  status check_receivers(const put_options& options) const {
    const std::set ranks(options.dst_ranks.begin(), options.dst_ranks.end());
    if (options.receivers == 0 || ranks.size() != options.dst_ranks.size())
      return fail(errc::invalid_argument,
                  "a put needs at least one receiver, and names each rank once");
    if (world_size_ != 0 && !ranks.empty() && *ranks.rbegin() >= world_size_)
      return fail(errc::invalid_argument, "dst_rank {} is not in a world of {}", *ranks.rbegin(),
                  world_size_);
    return {};
  }

  template <class Order>
  relay_operation start(Order order, std::optional<duration> timeout,
                        relay_metadata metadata = {}) {
    const auto completion = std::make_shared<relay_completion>();
    const auto id = order.facts.id;
    order.facts.timeout = timeout.value_or(default_timeout);
    order.facts.firm = timeout.has_value();
    order.facts.completion = end_when_dropped(completion);
    stage_->post(std::move(order));
    return relay_operation{completion,
                           {[stage = stage_, id] { stage->post(cancel_order{id}); },
                            [stage = stage_, id](duration time) {
                              stage->post(retime_order{id, time});
                            },
                            [stage = stage_](const std::function<bool()>& done) {
                              stage->with(
                                  [&done](relay_stage& running) { running.poll_briefly(done); });
                            }},
                           std::move(metadata)};
  }

  void drain(std::optional<std::string> request_id, duration grace) {
    const auto drained = std::make_shared<relay_completion>();
    stage_->post(drain_order{std::move(request_id), grace, end_when_dropped(drained)});
    drained->wait_until(relay_step::ended, never);
  }

  relay_metadata identity_;
  std::uint32_t world_size_;
  std::shared_ptr<stage_holder> stage_;
  std::atomic<operation_id> last_id_{0};
};

using choice_list = std::vector<relay_stage::path_choice>;

/// Every transport by priority, or the one that this thread has asked for. NCCL's own sockets take
/// no credentials, so it is used only by name.
choice_list all_paths(const relay_options& options) {
  if (auto wanted = backend_choice::current().name_for("transport"); !wanted.empty())
    return {{std::move(wanted)}};
  choice_list choices;
  for (const auto& name : backend_registry::global().names(
           "transport", options.device.kind == device_kind::cpu ? "transfer" : "pull"))
    if (name != "nccl")
      choices.push_back({name, false});
  return choices;
}

result<std::unique_ptr<relay>> start_relay(const relay_options& options,
                                           const choice_list& choices) {
  if (options.world_size != 0 && options.rank >= options.world_size)
    return fail(errc::invalid_argument, "rank {} is not in a world of {}", options.rank,
                options.world_size);
  TOWPATH_TRY(stage, relay_stage::start(options, choices));
  return std::unique_ptr<relay>{
      std::make_unique<native_relay>(std::move(stage), options.world_size)};
}

/// With no `choices`, it takes all paths.
void add_type(const std::string& name, int priority, const choice_list& choices) {
  const relay_factory make = [choices](const relay_options& options) {
    return start_relay(options, choices.empty() ? all_paths(options) : choices);
  };
  const auto path = backend_registry::global().constraints("transport", name, "pull");
  const auto needs = path ? *path : backend_constraints{};
  static_cast<void>(backend_registry::global().add({.kind = "relay",
                                                    .name = name,
                                                    .priority = priority,
                                                    .operations = {{"create", needs}},
                                                    .implementation = make}));
}

} // namespace

result<std::unique_ptr<relay>> create_native_relay(const relay_options& options,
                                                   std::vector<std::string> transports) {
  choice_list choices;
  for (auto& name : transports)
    choices.push_back({std::move(name)});
  return start_relay(options, choices);
}

result<std::unique_ptr<relay>> create_native_relay(const relay_options& options, std::string name,
                                                   transport_factory make) {
  return start_relay(options, {{std::move(name), true, std::move(make)}});
}

void register_relay_types() {
  add_type("auto", 200, {});
  add_type("cuda", 150, {{"cuda"}, {"shm", false}});
  add_type("shm", 100, {{"shm"}});
  add_type("rdma", 50, {{"rdma"}, {"tcp", false}});
  add_type("nccl", 20, {{"nccl"}, {"tcp", false}});
  add_type("tcp", 10, {{"tcp"}});
}

} // namespace towpath
