#pragma once

#include <towpath/core/os/mapping.hpp>
#include <towpath/relay/host.hpp>
#include <towpath/relay/operation_table.hpp>
#include <towpath/relay/pool.hpp>
#include <towpath/relay/protocol.hpp>
#include <towpath/relay/slot_sender.hpp>

#include <algorithm>
#include <deque>

namespace towpath::detail::relay {

/// The sending half of a relay: published tensors, their credits and their receivers.
///
/// Receivers read a source in place where their transport can. Otherwise it is staged into its
/// credit's range of the pool, and they read behind the copy.
///
/// The puts for the same ranks first share a window of the pool's size. That bounds them even when
/// they have yielded their credit, so ranks that take nothing need not keep the pool from others.
/// Nor does a receiver that freezes in mid-get: it is probed, and evicted if it stays silent.
///
/// Once a receiver that shares its memory has joined, a put for one receiver is also offered in a
/// slot. It then has no `readers`, and must leave its slot before it gets one.
class publisher {
public:
  publisher(host& world, operation_table& operations, pool& credits,
            std::shared_ptr<slot_sender> slots)
      : host_(world), operations_(operations), pool_(credits), slot_sender_(std::move(slots)),
        slots_(slot_sender_->slots()) {}
  publisher(const publisher&) = delete;
  publisher& operator=(const publisher&) = delete;
  ~publisher() { withdraw_all({errc::cancelled, "closed"}); }

  void start(put_order order);
  void start(const allocate_order& order);
  void release(operation_id id);

  /// Ends a put that has been finished in its slot, or else has its receiver say when it is.
  void watch(operation_id id);

  /// Ends all the puts that have been finished in their slots, and takes back their credit.
  void collect_all();

  /// See `slot_sender`. The calls for frames, links and `settle` do this themselves.
  void take_held_puts();

  /// Takes the held puts, and has no more held.
  void stop_holding();

  /// Lets no receiver succeed by a slot any more, and fails the held puts.
  void withdraw_all(const error& reason);

  void on_frame(link_id link, const frame& received);
  void on_closed(link_id link, const error& reason);

  /// Hands out what credit has come back, and returns when to call it again.
  time_point settle(time_point now);

  /// What receivers still borrow of puts that have ended.
  std::uint64_t quarantined_bytes() const;

  std::uint64_t staging_fallbacks() const { return staging_fallbacks_; }

private:
  /// The far end of a link that has asked for a put.
  struct receiver {
    std::uint32_t rank = 0;
    /// Higher for one that came later.
    std::uint64_t arrival = 0;
  };

  /// A put's tensors, as one receiver may pull them. Dropping it withdraws them.
  using exposures = std::shared_ptr<result<std::vector<exposure>>>;

  struct reader {
    link_id link;
    std::uint32_t rank = 0;
    read_mode mode{};
    bool takes_bytes = true;
    bool staged = false;
    bool granted = false;
    /// What it was granted in the pool may have been overwritten since.
    bool evicted = false;
    /// The request that it awaits a reply to, and how much it had then.
    std::optional<std::uint64_t> call;
    std::uint64_t have = 0;
    exposures exposed;
    /// Names the job that is exposing the tensors for it. Zero if there is none.
    std::uint64_t exposing = 0;
    /// Why it is staged, if the cause lies on this side.
    std::string staged_because;

    bool borrows() const { return granted && mode == read_mode::borrow; }
  };

  using reader_key = std::pair<incarnation, std::uint64_t>;

  struct put {
    put_order order;
    std::vector<std::uint64_t> offsets;
    /// The allocations that its tensors lie in, and its own credit if it needs one.
    std::vector<pool_share> allocations;
    pool_share credit;
    pool_share window;
    /// The source of a staged put that has had to leave the pool.
    mapping own_copy;
    time_point credited_at{};
    bool in_pool = false;
    bool has_room = false;
    /// Whether the tensors are in memory, and the caller's stream has finished with them.
    bool written = false;
    std::uint64_t staged_bytes = 0;
    /// The job that waits for the tensors, or stages some of them.
    std::shared_ptr<stop_gate> staging;
    /// Names the job that is staging it, whose reports may come late. Zero if there is none.
    std::uint64_t stage_job = 0;
    /// Exposures that an executor makes and withdraws. The put ends only after them.
    std::size_t slow_exposures = 0;
    /// While receivers have its memory open and only the caller keeps that allocated, the put waits
    /// for the release of this lease.
    std::weak_ptr<void> open_memory;
    std::size_t open_memory_leases = 0;
    /// It was cancelled or has timed out, and waits for no receiver.
    bool stopped = false;
    /// It is offered at most once.
    bool was_offered = false;
    bool watched = false;
    std::map<reader_key, reader> readers;
    std::set<std::uint32_t> settled_ranks;
    std::size_t settled = 0;
    /// A receiver's failure, kept until the others have finished.
    status verdict;
    bool closing = false;
    bool ended = false;

    std::uint64_t size() const { return offsets.back(); }
    bool in_slot() const { return order.offer.has_value(); }
    bool is_staged() const { return in_pool || staged_bytes == size(); }

    bool reads_the_pool() const {
      return std::ranges::any_of(readers, [](const auto& each) { return each.second.staged; });
    }

    void leave_the_pool() {
      credit = nullptr;
      staged_bytes = 0;
    }
  };

  bool find_allocations(put& work) const;
  std::string what_it_awaits(const put& work) const;
  void enter_window(put& work);
  void ask_for_credit(put& work);
  void serve_queues();
  bool has_waiters() const;
  /// Takes the credit from puts that have long held it unused, if other work waits for it. Returns
  /// whether any has come back at once.
  bool yield_idle_credit(time_point now);
  bool can_spare_credit(put& work, time_point now);
  void evict_silent_readers(put& work, time_point now);
  /// Sends a probe, unless one is unanswered.
  bool is_silent(link_id link, time_point now);
  /// Makes a staged put an ordinary one, of a private copy, since its caller's source is gone.
  void move_out_of_pool(put& work);
  void add(put_order&& order);
  void on_joined_changed();
  std::optional<std::uint64_t> free_credit() const;
  void join(link_id link, std::uint64_t call, const request& wanted);
  void offer_in_slot(put& work);
  /// Returns whether it has been closed, because a receiver has finished with its slot.
  bool collect(put& work);
  /// Watches the puts that were offered by `offered_by`, and ends the oldest ones that are
  /// finished.
  void watch_offers(time_point offered_by);
  /// The link that has claimed a slot, if it is still open.
  std::optional<link_id> claimant(slot_state seen) const;
  /// Takes the put out of its slot, unless a receiver has changed that since it was `seen`.
  bool leave_slot(put& work, slot_state seen);
  /// The same for a receiver that asks in frames. Fails if another one has the put.
  status leave_slot_for(put& work, const receiver& asking);
  bool can_spare_offered_credit(put& work, time_point now);
  status open(put& work, link_id link, std::uint64_t call, const request& wanted);
  void advance(put& work);
  /// Fails if the reader had to be refused.
  status answer(put& work, reader& asking);
  result<reply> grant(put& work, reader& asking);
  /// Those that a reader gets: the put's own, or their copies in the pool.
  std::vector<tensor_view> sources_for(const put& work, const reader& asking) const;
  /// Leaves `asking.exposed` empty if that is slow, and has an executor do it.
  void expose(put& work, reader& asking);
  void on_exposed(operation_id id, std::uint64_t job, const exposures& made);
  void keep_while_open(put& work, const exposure& exposed);
  void note_staging(const put& work, const reader& asking);
  tensor_view staged_view(const put& work, std::size_t index) const;
  void stage(put& work);
  void on_staged(operation_id id, std::uint64_t job, std::uint64_t bytes);
  void await_caller(put& work);
  void page_in(put& work);
  /// Runs `job` on an executor, and then `then` if the put is still there.
  void run_for(put& work, std::function<status(const gpu::stop_check&)> job,
               std::function<void(put&)> then);
  void settle_receiver(put& work, std::uint32_t rank, const status& outcome);
  void close(put& work, const status& outcome);
  void send_reply(link_id link, std::uint64_t call, const reply& content);

  host& host_;
  operation_table& operations_;
  pool& pool_;
  std::shared_ptr<slot_sender> slot_sender_;
  slot_table slots_;
  /// The held puts that are being added. If that throws, they must still be withdrawn.
  std::vector<put_order> taken_;
  time_point next_look_ = never;
  /// The links that may claim slots.
  std::map<receiver_number, link_id> joined_;
  /// The puts whose receivers will send no frame, each with when it was offered, the oldest first.
  std::deque<std::pair<operation_id, time_point>> unwatched_;
  std::map<operation_id, put> puts_;
  /// Only the accounts of these are used, and never their ranges.
  std::map<std::vector<std::uint32_t>, pool> windows_;
  /// The puts and allocations that wait for credit.
  std::set<operation_id> queued_;
  time_point next_yield_{};
  std::map<std::uint64_t, pool_share> allocations_;
  std::map<operation_id, std::uint64_t> allocation_offsets_;
  std::map<link_id, receiver> receivers_;
  std::uint64_t arrivals_ = 0;
  std::uint64_t last_job_ = 0;
  std::uint64_t staging_fallbacks_ = 0;
  /// The links that answer probes, each with the time of its unanswered one, or `never`.
  std::map<link_id, time_point> probes_;
};

error put_is_gone();
error put_is_taken();
error too_large(std::string_view what, std::uint64_t size, std::uint64_t capacity);

} // namespace towpath::detail::relay
