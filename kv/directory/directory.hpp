#pragma once

#include <towpath/core/time.hpp>
#include <towpath/kv/directory/directory_protocol.hpp>
#include <towpath/kv/directory/lost_keys.hpp>
#include <towpath/kv/directory/tag_set.hpp>
#include <towpath/kv/key_change.hpp>
#include <towpath/kv/limits.hpp>
#include <towpath/messages/members.hpp>

#include <deque>
#include <functional>
#include <map>

namespace towpath::kv {

/// One node's part in knowing who holds which block: its shard, its announcements to the other
/// shards, and its clients' questions.
///
/// A shard keeps only what holders have told it on their present links, so it is rebuilt from them.
/// While any shard is incomplete or silent, questions go to the holders themselves.
///
/// A shard also remembers why keys were lost. What a holder has of its own shard it tells the next
/// in line too, so that somebody knows of all its keys if it dies.
class directory {
public:
  /// The node's own tiers.
  struct holdings {
    std::function<bool(const block_key&)> has;
    /// Visits the next slice of those keys, from a cursor of zero on. Returns whether it was the
    /// last.
    std::function<bool(std::uint64_t& cursor, std::size_t count,
                       const std::function<void(const block_key&)>&)>
        scan;
    /// Takes a `share`.
    std::function<void(const directory_message&)> on_shared;
    /// Optional. Whether it can get a block that it does not announce, if no member has it.
    std::function<bool(const block_key&)> can_fetch{};
  };

  /// Takes the request, its answer, and for each key what a shard knows of its loss.
  using callback =
      std::function<void(const locate_request&, locate_reply, std::span<const miss_reason>)>;

  /// A policy learns from whole conversations, whose turns may come to any node. Up to this size
  /// all nodes are told of each lookup and load; beyond it, only those that hold some of it.
  static constexpr std::size_t max_observers = 8;

  /// A member that leaves a message unanswered for this long is passed over until it answers.
  static constexpr duration answer_timeout = std::chrono::milliseconds{500};

  /// How often one search may ask other members. Each round may take a quarter of the call's time.
  static constexpr int max_rounds = 3;

  directory(incarnation self, std::string address, holdings own,
            std::size_t slice = blocks_per_slice)
      : self_(self), address_(std::move(address)), own_(std::move(own)), slice_(slice) {}

  void set_members(const std::vector<member>& others, time_point now);
  bool is_in_cluster() const { return !peers_.empty(); }

  /// The keys that the node may have got or lost.
  void announce(std::span<const key_change> changed, time_point now);

  /// Why the node, or a holder that told its shard, has lost the key. `never_seen` if it cannot
  /// say.
  miss_reason loss_of(std::uint64_t tag) const;

  /// Calls `done` once other nodes would find all that has been announced.
  void when_announced(std::function<void()> done, time_point now);

  /// Answers a client's `locate`, with this node as holder zero.
  void locate(locate_request wanted, callback done, time_point now);

  void on_message(const peer_message& received, time_point now);
  void advance(time_point now);
  time_point next_wakeup() const;

  /// Goes on with what a change of the members has left to do, if that is due.
  void do_slice(time_point now);
  time_point next_slice() const;

  std::vector<peer_message> take_outgoing() { return std::exchange(outgoing_, {}); }

  std::uint64_t entries() const;
  std::uint64_t members() const { return std::max<std::size_t>(peers_.size(), 1); }

private:
  static constexpr channel_id own_link{};

  /// The node itself is one too, on `own_link`.
  struct peer {
    member who;
    /// What it holds of our shard, and the view for which that is all.
    tag_set part;
    std::uint64_t view = 0;
    /// When each message went that it has yet to answer, and how many it has answered.
    std::deque<time_point> awaited;
    std::uint64_t answered = 0;
    /// How many it has answered once it has taken in the last slice of a move.
    std::uint64_t slice_end = 0;

    bool is_late(time_point now) const {
      return !awaited.empty() && now >= awaited[0] + answer_timeout;
    }
  };

  struct search {
    locate_request wanted;
    callback done;
    /// For each holder, the positions of its keys.
    std::map<incarnation, std::vector<std::uint32_t>> found;
    std::vector<miss_reason> losses;
    /// Who has yet to answer, with the positions that a shard was asked for.
    std::map<channel_id, std::vector<std::uint32_t>> asked;
    bool asks_holders = false;
    bool complete = true;
    /// Whether the members changed during the round.
    bool outdated = false;
    int rounds = 0;
    time_point deadline;
  };

  struct waiter {
    /// How many messages each link must have answered.
    std::vector<std::pair<channel_id, std::uint64_t>> answers;
    std::function<void()> done;
  };

  using shard_list = std::vector<std::pair<incarnation, channel_id>>;
  using announcements = std::map<channel_id, directory_message>;

  /// The owner of a tag, and the next in line if that is this node. Otherwise the owner again.
  using shard_pair = std::array<channel_id, 2>;

  static shard_pair shards_for(std::uint64_t tag, const shard_list& shards);
  void add_loss(announcements& batches, channel_id link, std::uint64_t tag, miss_reason why,
                time_point now);
  void move_slice(time_point now);
  void send(channel_id link, const directory_message& message, time_point now);
  void send_all(announcements& batches, time_point now);
  void ask(std::uint64_t number, search& work, time_point now);
  directory_message answer(peer& from, const directory_message& question);
  void on_answer(peer& from, const directory_message& message);
  void finish(search& work, time_point now);

  incarnation self_;
  std::string address_;
  holdings own_;
  std::size_t slice_;
  std::map<channel_id, peer> peers_;
  shard_list shards_;
  /// While keys move to their new shards: the lists by which any may have been announced.
  std::vector<shard_list> former_shards_;
  std::uint64_t move_cursor_ = 0;
  lost_keys lost_;
  /// What members had of our shard when they left, until it is in `lost_`. Even freeing it at once
  /// would take too long, so a node that is left alone puts its own part here too, with no reason.
  std::deque<std::pair<tag_set, miss_reason>> departed_;
  std::uint64_t view_ = 0;
  bool trusts_shards_ = false;
  std::map<std::uint64_t, search> searches_;
  std::uint64_t last_number_ = 0;
  std::vector<waiter> waiters_;
  std::vector<peer_message> outgoing_;
};

} // namespace towpath::kv
