#pragma once

#include <towpath/experts/expert_router_actor.hpp>
#include <towpath/experts/host/engine.hpp>
#include <towpath/experts/host/loader.hpp>
#include <towpath/simulator/scripted_actor.hpp>
#include <towpath/testing/random_batch.hpp>

#include <map>

namespace towpath::simulator {

/// The model that `random_checkpoint` stands for. Another seed gives other weights.
detail::experts::hosted_model open_random_model(std::uint64_t seed = 1);

/// Sends a router random batches of that model. It checks that each call ends by its deadline,
/// that a result has the bits of a local computation, and that nothing is written afterwards.
class expert_workload : public std::enable_shared_from_this<expert_workload> {
public:
  expert_workload(simulation& run, expert_router_actor router, process_id process);

  void start();

  /// `then` gets the outcome, once it has been checked. Returns the call's tag.
  std::uint64_t submit(duration timeout, std::function<void(const status&)> then = {});
  void cancel(std::uint64_t tag) const { caller_.tell(router_, msg::expert_cancel{tag}); }

  bool is_idle() const { return calls_.empty(); }
  std::size_t verified_calls() const { return verified_; }
  status check_untouched(std::size_t newest = SIZE_MAX) const;

private:
  struct call {
    detail::experts::random_batch batch;
    byte_buffer expected;
    time_point deadline;
  };

  void on_ended(std::uint64_t tag, const status& outcome);

  simulation& run_;
  expert_router_actor router_;
  scripted_actor caller_;
  detail::experts::hosted_model model_ = open_random_model();
  detail::experts::expert_map weights_ = *model_.load(*model_.choose({}));
  detail::experts::engine engine_{model_.source->shape(), model_.kernel, 1};
  std::uint64_t last_tag_ = 0;
  std::map<std::uint64_t, std::shared_ptr<call>> calls_;
  std::vector<std::shared_ptr<call>> ended_;
  std::size_t verified_ = 0;
};

} // namespace towpath::simulator
