#include <towpath/client/kv_cache.hpp>

#include <towpath/client/client_setup.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/process_setup.hpp>
#include <towpath/core/os/timer_thread.hpp>
#include <towpath/node/server.hpp>

namespace towpath {

struct kv_cache::state {
  std::unique_ptr<server> embedded;
  std::shared_ptr<timer_thread> timer = std::make_shared<timer_thread>();
  std::shared_ptr<kv_driver> driver;
  kv_rank rank;
  std::uint32_t stage = 0;
  std::mutex model_mutex;
  std::shared_ptr<const kv_model> model;

  ~state() {
    if (driver)
      driver->close();
    timer->stop();
  }

  std::shared_ptr<const kv_model> current_model() {
    const std::lock_guard lock{model_mutex};
    return model;
  }

  status open(result<kv_client_settings> wanted) {
    TOWPATH_CHECK(wanted);
    auto& settings = *wanted;
    model = std::make_shared<kv_model>(settings.geometry.model());
    rank = settings.geometry.rank();
    stage = settings.geometry.stage();
    driver = std::make_shared<kv_driver>(std::move(settings),
                                         std::bind_front(&timer_thread::wake_by, timer));
    timer->start("towpath-timer", [this] { driver->advance(); });
    driver->connect();
    return driver->wait_until_connected();
  }
};

/// Turns an operation's outcome into what its call returns.
template <class T>
class kv_cache::call_state final : public detail::operation_state<T> {
public:
  call_state(std::shared_ptr<kv_driver> driver, std::shared_ptr<kv_driver::pending> work)
      : driver_(std::move(driver)), work_(std::move(work)) {}

  ~call_state() override {
    if (!done()) {
      cancel();
      driver_->wait(*work_);
    }
    if (work_->outcome && work_->outcome->lease != lease_id{} && !lease_taken_)
      static_cast<void>(driver_->release(work_->outcome->lease));
  }

  result<T> wait() override {
    driver_->wait(*work_);
    TOWPATH_CHECK(work_->outcome);
    const auto& outcome = *work_->outcome;
    if constexpr (std::is_same_v<T, kv_lease>) {
      if (lease_taken_.exchange(true))
        return fail(errc::stale_handle, "an earlier wait has taken the lease");
      kv_lease lease;
      lease.driver_ = driver_;
      lease.id_ = outcome.lease;
      lease.blocks_ = outcome.blocks;
      return lease;
    } else if constexpr (std::is_same_v<T, store_counts>) {
      return store_counts{outcome.blocks, outcome.skipped, outcome.refused};
    } else if constexpr (std::is_same_v<T, std::size_t>) {
      return outcome.blocks + outcome.skipped;
    } else if constexpr (std::is_same_v<T, std::vector<kv_holder>>) {
      return outcome.holders;
    } else if constexpr (std::is_same_v<T, std::vector<kv_source>>) {
      return outcome.sources;
    } else if constexpr (std::is_same_v<T, kv_outcome>) {
      return outcome;
    } else {
      return outcome.flags;
    }
  }

  bool wait_for(duration time) override {
    return driver_->wait(*work_, deadline_after(steady_clock::now(), time));
  }

  bool done() const override { return work_->done; }
  void cancel() override { driver_->cancel(*work_); }
  void on_done(std::function<void()> callback) override {
    driver_->on_done(*work_, std::move(callback));
  }

private:
  std::shared_ptr<kv_driver> driver_;
  std::shared_ptr<kv_driver::pending> work_;
  std::atomic<bool> lease_taken_{false};
};

kv_lease& kv_lease::operator=(kv_lease&& other) noexcept {
  if (this != &other) {
    if (driver_)
      static_cast<void>(release());
    driver_ = std::move(other.driver_);
    id_ = other.id_;
    blocks_ = std::exchange(other.blocks_, 0);
  }
  return *this;
}

kv_lease::~kv_lease() {
  if (driver_)
    static_cast<void>(release());
}

status kv_lease::release() {
  if (!driver_)
    return kv::unknown_lease();
  blocks_ = 0;
  return std::exchange(driver_, nullptr)->release(id_);
}

result<kv_cache> kv_cache::connect(const std::string& address, kv_model model,
                                   const kv_cache_options& options) {
  return guarded_open([&]() -> result<kv_cache> {
    auto made = std::make_unique<state>();
    TOWPATH_CHECK(made->open(settings_for(address, std::move(model), options, nullptr)));
    return kv_cache{std::move(made)};
  });
}

result<kv_cache> kv_cache::connect_in(client_environment world, const std::string& address,
                                      kv_model model) {
  auto made = std::make_unique<state>();
  TOWPATH_CHECK(made->open(settings_for(address, std::move(model), {}, std::move(world))));
  return kv_cache{std::move(made)};
}

result<kv_cache> kv_cache::embed(const node_config& node, kv_model model,
                                 const kv_cache_options& options) {
  return guarded_open([&]() -> result<kv_cache> {
    TOWPATH_CHECK(model.validate());
    auto made = std::make_unique<state>();
    TOWPATH_TRY(embedded, server::start(node, server::reach::this_process));
    made->embedded = std::move(embedded);
    TOWPATH_CHECK(
        made->open(settings_for({}, std::move(model), options, made->embedded->endpoint())));
    return kv_cache{std::move(made)};
  });
}

kv_cache::kv_cache(std::unique_ptr<state> connected) : state_(std::move(connected)) {}
kv_cache::kv_cache(kv_cache&&) noexcept = default;
kv_cache& kv_cache::operator=(kv_cache&&) noexcept = default;
kv_cache::~kv_cache() = default;

kv_model kv_cache::model() const {
  return *state_->current_model();
}

kv_rank kv_cache::rank() const {
  return state_->rank;
}

std::uint32_t kv_cache::stage() const {
  return state_->stage;
}

status kv_cache::set_revision(std::string revision) {
  auto revised = std::make_shared<kv_model>(model());
  revised->revision = std::move(revision);
  TOWPATH_CHECK(revised->validate());
  const std::lock_guard lock{state_->model_mutex};
  state_->model = std::move(revised);
  return {};
}

result<kv_keys> kv_cache::keys(std::span<const token_id> tokens, const kv_scope& scope) const {
  return kv_keys::from_tokens(*state_->current_model(), tokens, scope);
}

result<kv_keys> kv_cache::engine_keys(std::span<const std::string> keys, const kv_scope& scope,
                                      const key_relation& relation) const {
  return kv_keys::from_engine(*state_->current_model(), keys, scope, relation);
}

std::optional<kv_connection> kv_cache::connection() const {
  return state_->driver->home();
}

std::uint64_t kv_cache::round_trips() const {
  return state_->driver->round_trips();
}

template <class T>
operation<T> kv_cache::start(mode how, kv_call call, const kv_lease* lease) {
  const auto& driver = state_->driver;
  // Another cache's lease could share a number with one of ours, so it gets one that nobody has.
  if (lease != nullptr)
    call.lease = lease->driver_ == driver ? lease->id_ : lease_id{UINT64_MAX};
  return operation<T>{std::make_unique<call_state<T>>(
      driver, driver->submit(std::move(call), how == mode::blocking))};
}

operation<std::size_t> kv_cache::submit(kv_call call) {
  return start<std::size_t>(mode::asynchronous, std::move(call));
}

operation<kv_outcome> kv_cache::call_async(kv_call call) {
  return start<kv_outcome>(mode::asynchronous, std::move(call));
}

void kv_cache::note_stop(const kv_keys& keys, stop_reason why) {
  // A hint that cannot be sent is no loss, and the next call reports the cause.
  static_cast<void>(call_async({.verb = kv_verb::note_stop, .keys = keys, .stop = why}).wait());
}

status kv_cache::flush(duration timeout) {
  TOWPATH_CHECK(flush_async(timeout).wait());
  return {};
}

operation<std::size_t> kv_cache::flush_async(duration timeout) {
  return submit({.verb = kv_verb::flush, .timeout = timeout});
}

result<std::size_t> kv_cache::lookup(const kv_keys& keys, duration timeout) {
  return start<std::size_t>(mode::blocking, {kv_verb::lookup, keys, {}, {}, timeout}).wait();
}

operation<std::size_t> kv_cache::lookup_async(const kv_keys& keys, duration timeout) {
  return start<std::size_t>(mode::asynchronous, {kv_verb::lookup, keys, {}, {}, timeout});
}

result<std::vector<kv_source>> kv_cache::sources(const kv_keys& keys, duration timeout) {
  return sources_async(keys, timeout).wait();
}

operation<std::vector<kv_source>> kv_cache::sources_async(const kv_keys& keys, duration timeout) {
  return start<std::vector<kv_source>>(mode::asynchronous,
                                       {kv_verb::lookup, keys, {}, {}, timeout});
}

result<std::vector<kv_holder>> kv_cache::holders(const kv_keys& keys, duration timeout) {
  return holders_async(keys, timeout).wait();
}

operation<std::vector<kv_holder>> kv_cache::holders_async(const kv_keys& keys, duration timeout) {
  return start<std::vector<kv_holder>>(mode::asynchronous,
                                       {kv_verb::find_holders, keys, {}, {}, timeout});
}

result<std::vector<bool>> kv_cache::contains(const kv_keys& keys, duration timeout) {
  return start<std::vector<bool>>(mode::blocking, {kv_verb::contains, keys, {}, {}, timeout})
      .wait();
}

operation<std::vector<bool>> kv_cache::contains_async(const kv_keys& keys, duration timeout) {
  return start<std::vector<bool>>(mode::asynchronous, {kv_verb::contains, keys, {}, {}, timeout});
}

result<std::vector<bool>> kv_cache::is_being_stored(const kv_keys& keys, duration timeout) {
  return start<std::vector<bool>>(mode::blocking, {kv_verb::is_being_stored, keys, {}, {}, timeout})
      .wait();
}

operation<std::vector<bool>> kv_cache::is_being_stored_async(const kv_keys& keys,
                                                             duration timeout) {
  return start<std::vector<bool>>(mode::asynchronous,
                                  {kv_verb::is_being_stored, keys, {}, {}, timeout});
}

result<std::size_t> kv_cache::remove(const kv_keys& keys, duration timeout) {
  return start<std::size_t>(mode::blocking, {kv_verb::remove, keys, {}, {}, timeout}).wait();
}

operation<std::size_t> kv_cache::remove_async(const kv_keys& keys, duration timeout) {
  return start<std::size_t>(mode::asynchronous, {kv_verb::remove, keys, {}, {}, timeout});
}

result<kv_lease> kv_cache::pin(const kv_keys& keys, duration timeout) {
  return start<kv_lease>(mode::blocking, {kv_verb::pin, keys, {}, {}, timeout}).wait();
}

operation<kv_lease> kv_cache::pin_async(const kv_keys& keys, duration timeout) {
  return start<kv_lease>(mode::asynchronous, {kv_verb::pin, keys, {}, {}, timeout});
}

result<std::size_t> kv_cache::load(const kv_keys& keys, const kv_tensors& tensors,
                                   duration timeout) {
  return start<std::size_t>(mode::blocking, {kv_verb::load, keys, tensors, {}, timeout}).wait();
}

operation<std::size_t> kv_cache::load_async(const kv_keys& keys, const kv_tensors& tensors,
                                            duration timeout) {
  return start<std::size_t>(mode::asynchronous, {kv_verb::load, keys, tensors, {}, timeout});
}

result<std::size_t> kv_cache::load(const kv_lease& pinned, const kv_tensors& tensors,
                                   duration timeout) {
  return start<std::size_t>(mode::blocking, {kv_verb::load, {}, tensors, {}, timeout}, &pinned)
      .wait();
}

operation<std::size_t> kv_cache::load_async(const kv_lease& pinned, const kv_tensors& tensors,
                                            duration timeout) {
  return start<std::size_t>(mode::asynchronous, {kv_verb::load, {}, tensors, {}, timeout}, &pinned);
}

result<kv_lease> kv_cache::allocate(const kv_keys& keys, duration timeout) {
  return start<kv_lease>(mode::blocking, {kv_verb::allocate, keys, {}, {}, timeout}).wait();
}

operation<kv_lease> kv_cache::allocate_async(const kv_keys& keys, duration timeout) {
  return start<kv_lease>(mode::asynchronous, {kv_verb::allocate, keys, {}, {}, timeout});
}

result<store_counts> kv_cache::store(const kv_keys& keys, const kv_tensors& tensors,
                                     duration timeout) {
  return start<store_counts>(mode::blocking, {kv_verb::store, keys, tensors, {}, timeout}).wait();
}

operation<store_counts> kv_cache::store_async(const kv_keys& keys, const kv_tensors& tensors,
                                              duration timeout) {
  return start<store_counts>(mode::asynchronous, {kv_verb::store, keys, tensors, {}, timeout});
}

result<store_counts> kv_cache::store(kv_lease allocated, const kv_tensors& tensors,
                                     duration timeout) {
  return start<store_counts>(mode::blocking, {kv_verb::store, {}, tensors, {}, timeout}, &allocated)
      .wait();
}

operation<store_counts> kv_cache::store_async(kv_lease allocated, const kv_tensors& tensors,
                                              duration timeout) {
  return start<store_counts>(mode::asynchronous, {kv_verb::store, {}, tensors, {}, timeout},
                             &allocated);
}

} // namespace towpath
