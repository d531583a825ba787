#pragma once

#include <towpath/experts/grpc/messages.hpp>
#include <towpath/experts/grpc/rpc.hpp>
#include <towpath/experts/protocol.hpp>
#include <towpath/messages/frame.hpp>

#include <deque>

namespace towpath::detail::experts {

/// The gRPC port's logic: calls in, and frames for the host out. A call goes in rounds of one
/// frame, and calls take turns. Call numbers must rise.
class port_state {
public:
  struct arrival {
    std::shared_ptr<const std::string> message;
    /// It points into `message`.
    result<kit::request> wanted;
  };

  bool has_catalogue() const { return model_.hidden != 0; }

  /// Whether its request should be read.
  bool on_call(std::uint64_t number, std::shared_ptr<rpc::served_call> call, time_point now);
  void on_request(std::uint64_t number, arrival arrived);
  void on_ended(std::uint64_t number);
  void on_frame(const frame& content, time_point now);

  /// Also ends the calls that have taken too long.
  std::vector<frame> take_frames(time_point now);
  time_point next_wakeup() const;

  void refuse_all(const error& reason);

private:
  struct job {
    std::shared_ptr<rpc::served_call> call;
    time_point deadline;
    std::string request_id;
    rpc::metadata reply_fields;
    /// Whether it is an Execute call, whose reply has each token's weighted sum and not its rows.
    bool sums = false;
    bool finished = false;
    /// Its share of `held_bytes_`.
    std::size_t bytes = 0;
    std::shared_ptr<const std::string> message;
    kit::request wanted;
    std::string reply;
    std::size_t done_tokens = 0;
  };

  status admit(job& fresh);
  status check_experts(const kit::request& wanted) const;
  std::vector<std::uint32_t> missing_experts(const kit::request& wanted) const;
  std::size_t round_tokens(const job& each) const;
  result<byte_buffer> encode_round(const job& each, time_point now) const;
  void on_reply(std::uint64_t number, const forward_reply& reply, time_point now);
  void finish(job& each, const status& outcome) const;

  model_identity model_;
  std::map<expert_id, std::uint64_t> fingerprints_;
  std::map<std::uint64_t, job> jobs_;
  std::size_t held_bytes_ = 0;
  std::deque<std::uint64_t> waiting_;
  /// The bytes of the frames that the host has not answered.
  std::map<std::uint64_t, std::size_t> at_host_;
  std::size_t host_bytes_ = 0;
  time_point paused_until_ = never;
  std::vector<frame> outgoing_;
};

} // namespace towpath::detail::experts
