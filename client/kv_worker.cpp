#include <towpath/client/kv_worker.hpp>

#include <towpath/client/client_setup.hpp>
#include <towpath/core/fail.hpp>

#include <future>

namespace towpath {
namespace {

/// An operation that ended before it began.
class known_outcome final : public detail::operation_state<std::size_t> {
public:
  static operation<std::size_t> of(result<std::size_t> outcome) {
    auto state = std::make_unique<known_outcome>();
    state->outcome_ = std::move(outcome);
    return operation<std::size_t>{std::move(state)};
  }

  result<std::size_t> wait() override { return outcome_; }
  bool wait_for(duration) override { return true; }
  bool done() const override { return true; }
  void cancel() override {}
  void on_done(std::function<void()> callback) override { callback(); }

private:
  result<std::size_t> outcome_;
};

} // namespace

class kv_transfer::progress {
public:
  explicit progress(std::size_t layers) : layers_(layers) {}

  std::size_t layers() const { return layers_; }

  std::size_t copied() const {
    const std::lock_guard lock{mutex_};
    return copied_;
  }

  void on_copied(std::size_t layer) { advance(layer + 1, layer + 1); }
  void on_ended() { advance(0, SIZE_MAX); }

  void when(std::size_t layer, std::function<void()> callback) {
    std::unique_lock lock{mutex_};
    if (std::min(layer, layers_) >= passed_) {
      waiting_.emplace(std::min(layer, layers_), std::move(callback));
      return;
    }
    lock.unlock();
    callback();
  }

private:
  void advance(std::size_t copied, std::size_t passed) {
    std::vector<std::function<void()>> due;
    std::unique_lock lock{mutex_};
    copied_ = std::max(copied_, copied);
    passed_ = passed;
    while (!waiting_.empty() && waiting_.begin()->first < passed_)
      due.push_back(std::move(waiting_.extract(waiting_.begin()).mapped()));
    lock.unlock();
    for (const auto& callback : due)
      callback();
  }

  std::size_t layers_;
  mutable std::mutex mutex_;
  std::size_t copied_ = 0;
  std::size_t passed_ = 0;
  std::multimap<std::size_t, std::function<void()>> waiting_;
};

std::size_t kv_transfer::layers() const {
  return progress_->layers();
}

std::size_t kv_transfer::layers_done() {
  return done() && wait() ? progress_->layers() : progress_->copied();
}

void kv_transfer::on_layer(std::size_t layer, std::function<void()> callback) {
  progress_->when(layer, std::move(callback));
}

status kv_transfer::wait_for_layer(std::size_t layer) {
  if (layer >= progress_->layers())
    return fail(errc::invalid_argument, "there is no layer {}; the model has {}", layer,
                progress_->layers());
  const auto reached = std::make_shared<std::promise<void>>();
  const auto signal = reached->get_future();
  on_layer(layer, [reached] { reached->set_value(); });
  signal.wait();
  if (done())
    TOWPATH_CHECK(wait());
  return {};
}

result<kv_worker> kv_worker::start(kv_cache cache, std::vector<kv_pool> pools,
                                   const kv_worker_options& options) {
  TOWPATH_TRY(parts, worker_for(cache.model(), {.rank = cache.rank(), .stage = cache.stage()},
                                std::move(pools), options));
  kv_worker worker{std::move(parts.pools), std::move(cache)};
  worker.startup_ =
      parts.join ? worker.cache_.submit(*parts.join) : known_outcome::of(std::size_t{1});
  if (options.wait_for_group)
    TOWPATH_CHECK(worker.startup().wait());
  return worker;
}

kv_transfer kv_worker::transfer(const kv_transfer_order& order) {
  const auto layers = std::make_shared<kv_transfer::progress>(pools_.layers(order));
  auto call = pools_.call_for(order);
  if (call && order.by_layer)
    call->on_layer = [layers](std::size_t layer) { layers->on_copied(layer); };
  auto whole = call ? cache_.submit(std::move(*call)) : known_outcome::of(call.error());
  whole.on_done([layers] { layers->on_ended(); });
  return {layers, std::move(whole)};
}

} // namespace towpath
