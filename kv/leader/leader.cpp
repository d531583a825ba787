#include <towpath/kv/leader/leader.hpp>

#include <towpath/actors/service_actor.hpp>
#include <towpath/core/fail.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

class leader final : public service_actor<leader_actor> {
public:
  leader(caf::actor_config& config, std::shared_ptr<leader_state> state, tier_actor memory,
         std::vector<storage_actor> slow, std::vector<transport_actor> paths, reader_actor reader)
      : service_actor(config, "KV leader"), state_(std::move(state)), memory_(std::move(memory)),
        slow_(std::move(slow)), paths_(std::move(paths)), reader_(std::move(reader)) {}

  behavior_type make_behavior() override {
    set_exit_handler([this](const caf::exit_msg& exit) {
      if (exit.reason != caf::exit_reason::user_shutdown)
        return quit(exit.reason);
      state_->begin_stop(now());
      settle();
    });
    if (!reader_)
      state_->refuse_blocks();
    wake_by(state_->next_wakeup() == never ? never : now());
    return {
        [this](const msg::channel_opened& event) {
          const auto client = client_of(event.channel);
          state_->on_opened(client);
          send_members(*clients_.insert(client).first);
        },
        [this](const msg::frame_received& event) {
          const auto client = client_of(event.channel);
          if (const auto handled = state_->on_frame(client, event.content, now()); !handled) {
            log(log_level::warning, "dropping a client: {}", handled.error().message);
            send(paths_[path_and_channel_of(client).first], msg::close_channel{event.channel});
          }
          settle();
        },
        // The leader sends no requests.
        [](const msg::frame_refused&) {},
        [this](const msg::channel_closed& event) {
          clients_.erase(client_of(event.channel));
          state_->on_closed(client_of(event.channel), now());
          settle();
        },
        [this](msg::get_cache_stats) { return state_->stats(now()); },
        [this](const msg::purge& wanted) {
          auto reply = make_response_promise<caf::typed_response_promise<msg::purged>>();
          const auto done = [reply](result<purge_counts> counts) mutable {
            reply.deliver(msg::purged{std::move(counts)});
          };
          state_->purge(wanted.filter, done, now());
          settle();
          return reply;
        },
        [this](const msg::catch_up& missed) {
          cluster_ = missed.cluster;
          state_->catch_up(missed.purges, now());
          settle();
        },
        [this](const msg::members_changed& event) {
          cluster_ = event.cluster;
          members_.resize(event.members.size());
          std::ranges::transform(event.members, members_.begin(), &member::id);
          for (const auto client : clients_)
            send_members(client);
          state_->set_members(event.members, now());
          settle();
        },
        [this](const msg::from_leader& event) {
          state_->on_peer_message(event.topic, event.content, now());
          settle();
        },
        [this](const msg::hand_over& wanted) {
          auto reply = make_response_promise<caf::typed_response_promise<msg::handed_over>>();
          state_->hand_over(
              deadline_after(now(), wanted.timeout),
              [reply]() mutable { reply.deliver(msg::handed_over{}); }, now());
          settle();
          return reply;
        },
        [this](msg::drain) {
          state_->begin_drain();
          settle();
        },
        [this](msg::wakeup) {
          state_->advance(now());
          state_->do_slices([this] { return now(); });
          settle();
        },
    };
  }

  void on_exit() override {
    state_ = nullptr;
    memory_ = nullptr;
    slow_.clear();
    paths_.clear();
    reader_ = nullptr;
    cluster_ = nullptr;
  }

private:
  channel_id client_of(channel_id channel) {
    return client_on(position_of_sender(paths_), channel);
  }

  void send_frame(channel_id client, frame content) {
    const auto [path, channel] = path_and_channel_of(client);
    send(paths_[path], msg::send_frame{channel, std::move(content)});
  }

  void send_members(channel_id client) {
    send_frame(client,
               {frame_kind::notice, 0, encode(members_notice{state_->self(), members_, 1})});
  }

  void settle() {
    if (const auto step = cluster_ ? state_->take_clock_steps() : std::chrono::milliseconds{};
        step.count() != 0)
      send(cluster_, msg::clock_set_back{step});
    for (const auto topic : {leader_topic::directory, leader_topic::placement})
      for (auto& next : state_->take_peer_messages(topic))
        send(cluster_, msg::send_to_leader{topic, std::move(next)});
    for (auto& next : state_->take_reads())
      send_read(std::move(next));
    for (auto& next : state_->take_outgoing()) {
      if (!next.order) {
        send_reply(next);
        continue;
      }
      auto order = *std::exchange(next.order, std::nullopt);
      auto waiting = std::make_shared<outgoing>(std::move(next));
      request(memory_, caf::infinite, std::move(order))
          .then(
              [this, waiting](location_list& locations) {
                if (waiting->is_for_leader) {
                  state_->on_located(waiting->call, std::move(locations), now());
                  return settle();
                }
                waiting->set_locations(std::move(locations));
                if (waiting->storage)
                  return send_order(*waiting);
                send_reply(*waiting);
              },
              // The supervisor stops the node, and names the tier as the cause.
              [](const caf::error&) {});
    }
    wake_by(state_->next_wakeup());
    if (state_->has_stopped())
      quit(caf::exit_reason::user_shutdown);
  }

  void send_order(outgoing& next) {
    request(slow_[next.tier], caf::infinite, std::move(*next.storage))
        .then(
            [this, tier = next.tier, number = next.call](storage_report& report) {
              state_->on_report(tier, number, std::move(report), now());
              settle();
            },
            [](const caf::error&) {});
  }

  void send_read(block_read order) {
    const auto number = order.number;
    request(reader_, caf::infinite, std::move(order))
        .then(
            [this, number](const blocks_read& report) {
              state_->on_read(number, report.current, now());
              settle();
            },
            [](const caf::error&) {});
  }

  void send_reply(const outgoing& next) {
    auto payload = encode_reply(next.content);
    if (payload.size() > max_frame_bytes)
      payload =
          encode_reply(fail(errc::overloaded, "the blocks lie in too many pieces for one call"));
    send_frame(next.client, {frame_kind::reply, next.call, std::move(payload)});
  }

  std::shared_ptr<leader_state> state_;
  tier_actor memory_;
  std::vector<storage_actor> slow_;
  std::vector<transport_actor> paths_;
  reader_actor reader_;
  std::set<channel_id> clients_;
  cluster_actor cluster_;
  std::vector<incarnation> members_;
};

} // namespace

leader_actor spawn_leader(caf::actor_system& system, std::shared_ptr<leader_state> state,
                          tier_actor memory, std::vector<storage_actor> slow,
                          std::vector<transport_actor> paths, reader_actor reader) {
  return system.spawn<leader>(std::move(state), std::move(memory), std::move(slow),
                              std::move(paths), std::move(reader));
}

} // namespace towpath::kv
