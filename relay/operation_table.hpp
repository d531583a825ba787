#pragma once

#include <towpath/relay/orders.hpp>

#include <list>
#include <map>
#include <set>

namespace towpath::detail::relay {

inline constexpr std::size_t max_operations = 65536;

/// What all of a relay's operations have in common: a deadline, a request id, and a caller to tell.
class operation_table {
public:
  /// Ends the operation soon. It is called at most once.
  using stopper = std::function<void(const error&)>;

  /// False if the relay is closing or full, in which case the operation has ended already.
  bool add(const operation_facts& facts, time_point now, stopper stop);

  /// Tells the caller, unless it has been told, and forgets the operation.
  void end(operation_id id, status outcome, pooled_tensors tensors = {});

  void retime(const retime_order& order, time_point now);
  void cancel(operation_id id);
  void cancel(const cancel_actor_order& order);
  void cleanup(const cleanup_order& order);
  void close(const close_order& order, time_point now);

  /// Tells every caller at once, because the actor is going down.
  void abandon(const error& reason);

  void advance(time_point now);
  time_point next_wakeup() const { return deadlines_.empty() ? never : deadlines_.begin()->first; }

  bool is_closing() const { return closes_at_ != never; }
  bool has_room_for(std::size_t count) const {
    return !is_closing() && entries_.size() + count <= max_operations;
  }

  std::size_t size() const { return entries_.size(); }

private:
  struct entry {
    operation_facts facts;
    time_point deadline;
    stopper stop;
  };

  struct drain_in_progress {
    std::set<operation_id> awaited;
    std::shared_ptr<relay_completion> completion;
  };

  /// The operations that `chosen` accepts, the newest first, so that stopping them in this order
  /// hands none the credit of another. `completion` ends once they all have.
  std::vector<operation_id> await(const std::function<bool(const operation_facts&)>& chosen,
                                  const std::shared_ptr<relay_completion>& completion);
  void set_deadline(entry& changed, time_point deadline);
  void stop(operation_id id, const error& reason);

  std::map<operation_id, entry> entries_;
  std::set<std::pair<time_point, operation_id>> deadlines_;
  std::list<drain_in_progress> drains_;
  /// Once the relay is closing, when its grace ends.
  time_point closes_at_ = never;
};

} // namespace towpath::detail::relay
