#pragma once

#include <towpath/experts/router/batch.hpp>
#include <towpath/experts/router/router.hpp>
#include <towpath/experts/trace_context.hpp>

namespace towpath::detail::experts {

/// The address of the replica that a call would send an expert's rows to now.
result<std::string> select_replica(const router& routes, expert_id id);

struct call_options {
  duration timeout = default_timeout;
  trace_context trace;
  /// Empty means the driving thread's, or else the trace's parent.
  std::string request_id;
};

/// One call, driven by its caller's thread or by the router's actor. Only `advance` touches its
/// tensors, and destroying it cancels it. It sends each host one request a round, tries other
/// replicas after a failure, and asks a second one when the first is late.
class expert_call {
public:
  /// `on_reply` asks for a call of `advance`. It may run on any thread, and after the call is gone.
  expert_call(std::shared_ptr<router> routes, token_batch batch, call_options options,
              std::function<void()> on_reply);
  expert_call(const expert_call&) = delete;
  expert_call& operator=(const expert_call&) = delete;
  ~expert_call() { withdraw_all(); }

  /// Returns the outcome once there is one, and must then not be called again.
  std::optional<status> advance();

  time_point next_wakeup() const;

private:
  /// The rows of one expert in this round.
  struct group {
    std::uint32_t expert = 0;
    /// Each is a token of the round times top k, plus the choice.
    std::vector<std::uint32_t> rows;
    bool done = false;
    /// Who has been asked and has not answered, and who has failed it lately.
    std::vector<const host_link*> asked;
    std::vector<const host_link*> failed;
    std::optional<error> last_failure;
    time_point without_replica_since = never;
    bool wants_another = false;
    /// Whether a replica with the usual numerics only had no room, and so is worth waiting for.
    bool usual_is_busy = false;
  };

  struct request {
    std::shared_ptr<host_link> link;
    std::uint64_t number = 0;
    /// Each with whether this host has its usual numerics.
    std::vector<std::pair<group*, bool>> groups;
    std::size_t rows = 0;
    std::uint64_t fingerprints = 0;
    time_point late_at;
  };

  struct mailbox {
    std::mutex mutex;
    std::vector<std::pair<std::uint64_t, result<byte_buffer>>> replies;
    std::function<void()> on_reply;
  };

  status start(time_point now);
  status step(time_point now);
  void begin_round();
  void take_replies();
  status use_reply(const request& answered, byte_buffer payload);
  void on_failed(const request& failed, const error& reason);
  status dispatch(time_point now);
  status wait_for_replica(group& each, const route_table& table, time_point now);
  void send(request next, time_point now);
  void withdraw_all();
  error timed_out(time_point now) const;

  std::shared_ptr<router> router_;
  token_batch batch_;
  call_options options_;
  time_point deadline_;
  std::uint64_t turn_;
  std::shared_ptr<mailbox> mailbox_ = std::make_shared<mailbox>();
  bool started_ = false;
  std::uint64_t model_ = 0;

  std::size_t first_token_ = 0;
  std::size_t round_tokens_ = 0;
  std::vector<group> groups_;
  std::vector<const std::byte*> rows_;
  std::vector<byte_buffer> payloads_;
  std::map<std::uint64_t, request> requests_;
  std::uint64_t last_request_ = 0;
  time_point retry_at_ = never;
};

} // namespace towpath::detail::experts
