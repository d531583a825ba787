#pragma once

#include <towpath/simulator/block_buffer.hpp>
#include <towpath/simulator/block_history.hpp>
#include <towpath/simulator/kv_scenario.hpp>
#include <towpath/simulator/scripted_actor.hpp>

#include <map>

namespace towpath::simulator {

/// KV clients of several models and ranks that make random calls, freeze and die. After every step
/// it checks that operations end once and by their deadlines, that ended means untouched, and that
/// loads give the right bytes or none.
class kv_workload : public std::enable_shared_from_this<kv_workload> {
public:
  static constexpr duration longest_timeout = std::chrono::milliseconds{1500};
  static constexpr duration longest_freeze = std::chrono::milliseconds{1200};

  /// Prompts come from a tree this deep, with two branches at each block.
  static constexpr std::size_t max_prompt_blocks = 5;
  static const std::array<kv_model, 2>& models();
  /// The bits of `path` pick the branches.
  static kv_keys prompt(const kv_model& model, std::uint64_t path, std::size_t blocks);

  static kv_keys random_prompt(simulation& run, const kv_model& model);

  using connector = std::function<simulated_client(const kv_model&, kv_rank)>;

  kv_workload(simulation& run, connector connect, bool with_disk, bool with_gpus);

  void start();
  /// Makes or cancels a call, releases a lease, or freezes or kills a client.
  void act();
  /// Lets the calls end, releases all leases, and checks every buffer once more.
  status finish();

  kv_scenario_counts counts;

  /// If it is set, it hears of every call.
  std::shared_ptr<block_history> history;

private:
  struct client {
    simulated_client link;
    scripted_actor caller;
    kv_model model;
    kv_rank rank;
    /// Leases from `pin` and `allocate`, with the verb that uses each.
    std::vector<kv_call> leases;
  };

  struct call_in_flight {
    std::shared_ptr<client> owner;
    kv_call call;
    time_point submitted;
    std::shared_ptr<block_buffer> buffer;
  };

  std::shared_ptr<client> connect();
  kv_call new_call(client& owner);
  void submit(const std::shared_ptr<client>& owner, kv_call call);
  static void release_one(client& owner);
  void on_ended(std::uint64_t tag, const result<kv_outcome>& outcome);
  void on_success(std::uint64_t tag, const call_in_flight& ended, const kv_outcome& outcome);
  status check_deadlines() const;
  status check_untouched(std::size_t newest) const;

  simulation& run_;
  connector connect_;
  bool with_disk_;
  std::optional<scenario_gpu> gpu_;
  std::vector<std::shared_ptr<client>> clients_;
  std::map<std::uint64_t, call_in_flight> calls_;
  std::uint64_t last_tag_ = 0;
  /// Kept to the end, so that a late write is a finding and not a crash.
  std::vector<std::shared_ptr<block_buffer>> ended_buffers_;
};

void freeze_for_a_while(simulation& run, process_id process, duration longest);

/// Fails if a running node still has a lease, or a store that waits.
status check_nothing_is_left(const simulated_node& node);

} // namespace towpath::simulator
