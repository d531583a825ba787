#pragma once

#include <towpath/core/time.hpp>
#include <towpath/experts/host/engine.hpp>
#include <towpath/experts/protocol.hpp>
#include <towpath/messages/expert_stats.hpp>
#include <towpath/messages/frame.hpp>

#include <list>
#include <map>
#include <set>

namespace towpath::detail::experts {

using expert_map = std::map<expert_id, expert_ptr>;

/// A transport's number, and a channel of it.
using client_id = std::pair<std::size_t, channel_id>;

/// An expert host's logic: frames in, batches and frames out. Calls that arrive while a batch runs
/// make up the next one.
class host_state {
public:
  struct call {
    client_id client;
    std::uint64_t number;
    byte_buffer payload;
    forward_request wanted;
    time_point deadline;
    /// One for each row, so that unloading never pulls weights from under a call.
    std::vector<expert_ptr> weights;
    std::uint64_t cost = 0;
    std::size_t reply_bytes = 0;
    byte_buffer reply;
    time_point arrived;
  };

  struct batch {
    std::list<call> calls;
    status outcome;

    /// Blocks, and touches nothing of the state.
    void compute(engine& cores);
  };

  struct outgoing {
    client_id client;
    frame content;
  };

  /// `paths` names the transports, by their numbers.
  host_state(model_identity model, std::string numerics, const std::vector<std::string>& paths);

  void on_opened(client_id client);
  void on_frame(client_id client, frame received, time_point now);
  void on_closed(client_id client);

  bool has(expert_id id) const { return experts_.contains(id); }
  void add(expert_map loaded);

  /// Returns how many it had.
  std::size_t remove(std::span<const expert_id> ids);

  void set_peers(std::vector<std::string> addresses);

  /// Null while one is running, or if nothing waits.
  std::shared_ptr<batch> take_batch(time_point now);
  void on_computed(batch& done, time_point now);

  std::vector<outgoing> take_outgoing() { return std::exchange(outgoing_, {}); }

  expert_stats stats() const;

private:
  status admit(call& fresh, time_point now);
  void drop_if(const error& reason, const std::function<bool(const call&)>& condition);
  void drop_expired(time_point now);
  void forget(const call& ended);
  std::uint32_t backlog() const;
  void announce(const std::set<client_id>& clients);

  model_identity model_;
  std::string numerics_;
  expert_map experts_;
  std::set<client_id> clients_;
  std::list<call> queue_;
  bool running_ = false;
  /// Of the calls that wait or run.
  std::uint64_t bytes_ = 0;
  std::uint64_t cost_ = 0;
  expert_counters counters_;
  std::map<expert_id, std::uint64_t> rows_;
  std::vector<traffic_stats> traffic_;
  std::vector<std::string> peers_;
  std::vector<outgoing> outgoing_;
};

} // namespace towpath::detail::experts
