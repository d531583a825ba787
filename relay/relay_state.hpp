#pragma once

#include <towpath/relay/fetcher.hpp>
#include <towpath/relay/publisher.hpp>
#include <towpath/relay/submitter.hpp>

namespace towpath::detail::relay {

struct environment;

/// All that a relay knows and decides: its operations, its pool, and its sending and receiving
/// halves. It has no thread and no lock, and leaves I/O to its `host`. Its owner calls `settle`
/// after each other call, and at the time that `settle` last returned.
class relay_state {
public:
  relay_state(host& io, const environment& world, const slot_ends& slots);

  void apply(order&& next);

  void on_opened(link_id link);
  void on_frame(link_id link, const frame& received);
  void on_refused(std::uint64_t call, const error& reason) { fetcher_.on_refused(call, reason); }
  void on_closed(link_id link, const error& reason);

  /// Hands out the credit that has come back, and acts on deadlines.
  time_point settle(time_point now);

  /// Whether no operation is in flight.
  bool idle() const { return operations_.size() == 0; }

  /// Ends all operations at once, because the relay is going down without closing.
  void abandon(const error& reason);

private:
  void handle(put_order& wanted) { publisher_.start(std::move(wanted)); }
  void handle(get_order& wanted) { fetcher_.start(std::move(wanted)); }
  void handle(const allocate_order& wanted) { publisher_.start(wanted); }
  void handle(const retime_order& wanted) { operations_.retime(wanted, host_.time()); }
  void handle(const cancel_order& wanted) { operations_.cancel(wanted.id); }
  void handle(const watch_order& wanted) { publisher_.watch(wanted.id); }
  void handle(const cancel_actor_order& wanted) { operations_.cancel(wanted); }
  void handle(const cleanup_order& wanted) { operations_.cleanup(wanted); }
  void handle(const close_order& wanted);
  void handle(const release_order& wanted);
  void handle(const report_order& wanted);
  void handle(const control::call& wanted);
  static void handle(const continuation& next) { next.then(); }

  /// The path to which a receiver may have a ticket.
  result<std::size_t> admit(const control::request& wanted) const;

  host& host_;
  std::vector<std::string> path_names_;
  std::vector<std::string> paths_left_out_;
  operation_table operations_;
  pool pool_;
  publisher publisher_;
  fetcher fetcher_;
};

} // namespace towpath::detail::relay
