#include <towpath/client/relay_types.hpp>

#include <towpath/client/backends.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/process_setup.hpp>
#include <towpath/core/text.hpp>
#include <towpath/relay/relay_stage.hpp>

namespace towpath {
namespace {

using namespace detail::relay;

using choice_list = std::vector<path_choice>;

class native_relay final : public relay {
public:
  explicit native_relay(environment world)
      : stage_(std::make_shared<relay_stage>(std::move(world))) {}

  ~native_relay() override { native_relay::close({}); }

  relay_operation put_async(std::vector<tensor_view> tensors, const put_options& options) override {
    return operation_for(stage_->calls().put(std::move(tensors), options));
  }

  relay_operation get_async(const relay_metadata& metadata, std::vector<tensor_view> destinations,
                            const get_options& options) override {
    return operation_for(stage_->calls().get(metadata, std::move(destinations), options));
  }

  relay_operation borrow_async(const relay_metadata& metadata,
                               const get_options& options) override {
    return operation_for(stage_->calls().borrow(metadata, options));
  }

  relay_operation allocate_async(dtype type, std::vector<std::int64_t> shape,
                                 duration timeout) override {
    return operation_for(stage_->calls().allocate(type, std::move(shape), timeout));
  }

  void cleanup(const std::string& request_id) override {
    stage_->calls().cleanup(request_id)->wait_until(relay_step::ended, never);
  }

  void close(duration grace) override {
    stage_->calls().close(grace)->wait_until(relay_step::ended, never);
    stage_->stop();
  }

  result<relay_route> explain(const relay_metadata& metadata) override {
    if (auto route = report(metadata).route)
      return std::move(*route);
    return fail(errc::not_found, "this relay has no connection to {}; a get makes one",
                metadata.address);
  }

  relay_stats stats() override { return report({}).stats; }

private:
  relay_report report(const relay_metadata& about) {
    const auto made = std::make_shared<relay_report>();
    stage_->calls().report(about, made)->wait_until(relay_step::ended, never);
    return *made;
  }

  relay_operation operation_for(result<submission> started) const {
    if (!started)
      return failed_operation(started.error());
    if (started->completion->reached(relay_step::ended))
      return relay_operation{std::move(started->completion), {}, std::move(started->metadata)};
    const auto id = started->id;
    // The three live together, so one owner is enough. The others then need no allocation.
    auto* stage = stage_.get();
    return relay_operation{
        std::move(started->completion),
        {[owner = stage_, id] { owner->calls().cancel(id); },
         [stage, id](duration time) { stage->calls().set_timeout(id, time); },
         [stage, id](const std::function<bool()>& done) { stage->poll_briefly(id, done); }},
        std::move(started->metadata)};
  }

  /// Operations share it, since they may outlive the relay.
  std::shared_ptr<relay_stage> stage_;
};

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

/// The `relay_factory` of Towpath's own types.
struct native_type {
  /// Empty means all paths.
  choice_list choices;

  result<environment> open(const relay_options& options) const {
    return open_environment(options, choices.empty() ? all_paths(options) : choices);
  }

  result<std::unique_ptr<relay>> operator()(const relay_options& options) const {
    TOWPATH_TRY(world, open(options));
    return std::unique_ptr<relay>{std::make_unique<native_relay>(std::move(world))};
  }
};

void add_type(const std::string& name, int priority, const choice_list& choices) {
  const relay_factory make = native_type{choices};
  const auto path = backend_registry::global().constraints("transport", name, "pull");
  const auto needs = path ? *path : backend_constraints{};
  static_cast<void>(backend_registry::global().add({.kind = "relay",
                                                    .name = name,
                                                    .priority = priority,
                                                    .operations = {{"create", needs}},
                                                    .implementation = make}));
}

} // namespace

result<relay_factory> find_relay_type(const std::string& name, const relay_options& options) {
  const auto choice = backend_choice::current_or("relay", name);
  auto found = backends().implementation<relay_factory>(
      {"relay", "create", {{"device", tensor_view{.device = options.device}}}}, choice);
  if (const auto type = choice.name_for("relay"); !found && found.error().code == errc::not_found &&
                                                  backends().constraints("transport", type, "pull"))
    return native_type{{{type}}};
  return found;
}

result<environment> open_relay_environment(const std::string& name, const relay_options& options) {
  TOWPATH_TRY(make, find_relay_type(name, options));
  if (const auto* type = make.target<native_type>())
    return type->open(options);
  return fail(errc::not_implemented,
              "the relay type {} is a class of its own, and has no actor; use create_relay, or "
              "register a transport instead",
              quote(name));
}

result<std::unique_ptr<relay>> create_native_relay(const relay_options& options, std::string name,
                                                   transport_factory make) {
  return guarded_open([&]() -> result<std::unique_ptr<relay>> {
    return native_type{{{std::move(name), true, std::move(make)}}}(options);
  });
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
