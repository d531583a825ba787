#pragma once

#include <towpath/core/time.hpp>
#include <towpath/kv/directory/directory_protocol.hpp>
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
class directory {
public:
  /// The node's own tiers.
  struct holdings {
    std::function<bool(const block_key&)> has;
    std::function<void(const std::function<void(const block_key&)>&)> each;
    /// Takes a `share`.
    std::function<void(const directory_message&)> on_shared;
  };

  /// A member that leaves a message unanswered for this long is passed over until it answers.
  static constexpr duration answer_timeout = std::chrono::milliseconds{500};

  /// How often one search may ask other members. Each round may take a quarter of the call's time.
  static constexpr int max_rounds = 3;

  directory(incarnation self, std::string address, holdings own);
  directory(const directory&) = delete;
  directory& operator=(const directory&) = delete;
  ~directory();

  void set_members(const std::vector<member>& others, time_point now);
  bool is_in_cluster() const { return !peers_.empty(); }

  /// The keys that the node may have got or lost.
  void announce(std::span<const block_key> changed, time_point now);

  /// Calls `done` once other nodes would find all that has been announced.
  void when_announced(std::function<void()> done, time_point now);

  /// Answers a client's `locate`, with this node as holder zero.
  void locate(locate_request wanted, std::function<void(locate_reply)> done, time_point now);

  void on_message(const peer_message& received, time_point now);
  void advance(time_point now);
  time_point next_wakeup() const;
  std::vector<peer_message> take_outgoing() { return std::exchange(outgoing_, {}); }

  std::uint64_t entries() const;
  std::uint64_t members() const { return std::max<std::size_t>(peers_.size(), 1); }

private:
  struct shard_part;

  /// The node itself is one too, on link zero.
  struct peer {
    member who;
    /// What it holds of our shard, and the view for which that is all.
    std::unique_ptr<shard_part> part;
    std::uint64_t view = 0;
    /// When each message went that it has yet to answer, and how many it has answered.
    std::deque<time_point> awaited;
    std::uint64_t answered = 0;

    bool is_late(time_point now) const {
      return !awaited.empty() && now >= awaited[0] + answer_timeout;
    }
  };

  struct search {
    locate_request wanted;
    std::function<void(locate_reply)> done;
    /// For each holder, the positions of its keys.
    std::map<incarnation, std::vector<std::uint32_t>> found;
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

  static channel_id owner_of(std::uint64_t tag, const shard_list& shards);
  void send(channel_id link, const directory_message& message, time_point now);
  void send_all(announcements& batches, time_point now);
  void ask(std::uint64_t number, search& work, time_point now);
  directory_message answer(peer& from, const directory_message& question);
  void on_answer(peer& from, const directory_message& message);
  void finish(search& work, time_point now);

  incarnation self_;
  std::string address_;
  holdings own_;
  std::map<channel_id, peer> peers_;
  shard_list shards_;
  std::uint64_t view_ = 0;
  bool trusts_shards_ = false;
  std::map<std::uint64_t, search> searches_;
  std::uint64_t last_number_ = 0;
  std::vector<waiter> waiters_;
  std::vector<peer_message> outgoing_;
};

} // namespace towpath::kv
