#include <towpath/experts/host/host_actor.hpp>

#include <towpath/actors/service_actor.hpp>
#include <towpath/core/guarded.hpp>

namespace towpath::detail::experts {
namespace {

struct batch_computed {
  std::shared_ptr<host_state::batch> batch;
};

struct experts_loaded {
  std::shared_ptr<result<expert_map>> experts;
};

} // namespace
} // namespace towpath::detail::experts

TOWPATH_LOCAL_MESSAGE(detail::experts::batch_computed)
TOWPATH_LOCAL_MESSAGE(detail::experts::experts_loaded)

namespace towpath::detail::experts {
namespace {

using host_interface = host_actor::extend<msg::event<batch_computed>, msg::event<experts_loaded>>;

class host final : public service_actor<host_interface> {
public:
  host(caf::actor_config& config, host_environment environment)
      : service_actor(config, "expert host"), world_(std::move(environment)),
        state_(std::in_place, world_.model.identity, world_.model.numerics, world_.path_names),
        engine_(std::make_shared<engine>(world_.model.source->shape(), world_.model.kernel,
                                         world_.threads)) {
    state_->add(std::move(world_.experts));
  }

  behavior_type make_behavior() override {
    return {
        [this](const msg::channel_opened& event) {
          state_->on_opened(client_of(event.channel));
          settle();
        },
        [this](msg::frame_received& event) {
          state_->on_frame(client_of(event.channel), std::move(event.content), now());
          settle();
        },
        // The host sends no requests.
        [](const msg::frame_refused&) {},
        [this](const msg::channel_closed& event) { state_->on_closed(client_of(event.channel)); },
        [this](msg::get_expert_stats) { return state_->stats(); },
        [this](const msg::change_experts& wanted) {
          auto reply = make_response_promise<promise>();
          changes_.emplace_back(wanted, reply);
          if (changes_.size() == 1)
            make_changes();
          return reply;
        },
        [this](const msg::set_expert_peers& peers) {
          state_->set_peers(peers.addresses);
          settle();
        },
        [this](const batch_computed& done) {
          state_->on_computed(*done.batch, now());
          settle();
        },
        [this](const experts_loaded& done) {
          auto& loaded = *done.experts;
          const auto count = loaded ? result<std::uint64_t>{loaded->size()} : loaded.error();
          if (loaded)
            state_->add(std::move(*loaded));
          end_change(count);
          make_changes();
        },
    };
  }

  /// Frees the weights now, although handles to this actor may live on.
  void on_exit() override {
    *stopped_ = true;
    world_ = {};
    engine_ = nullptr;
    state_.reset();
    changes_.clear();
  }

private:
  using promise = caf::typed_response_promise<msg::experts_changed>;

  client_id client_of(channel_id channel) { return {position_of_sender(world_.paths), channel}; }

  /// One at a time and in order, so that an unload cannot overtake a load.
  void make_changes() {
    while (!changes_.empty()) {
      const auto& wanted = changes_.front().first;
      auto ids = wanted.exactly.empty() ? world_.model.choose({wanted.layers, wanted.ids})
                                        : std::vector<expert_id>{};
      for (const auto& each : wanted.exactly)
        ids->push_back({each.layer, each.index});
      if (ids && wanted.load) {
        std::erase_if(*ids, [this](expert_id id) { return state_->has(id); });
        return world_.loading->post([model = world_.model, ids = std::move(*ids),
                                     stopped = stopped_,
                                     self = caf::actor_cast<host_interface>(this)] {
          caf::anon_send(self, experts_loaded{std::make_shared<result<expert_map>>(
                                   guarded([&] { return model.load(ids, *stopped); }))});
        });
      }
      end_change(ids ? result<std::uint64_t>{state_->remove(*ids)} : ids.error());
    }
  }

  void end_change(const result<std::uint64_t>& count) {
    settle();
    changes_.front().second.deliver(msg::experts_changed{count});
    changes_.pop_front();
  }

  void settle() {
    if (const auto next = state_->take_batch(now()))
      world_.computing->post([next, cores = engine_, self = caf::strong_actor_ptr{ctrl()},
                              here = world_.delivery != event_delivery::scheduled,
                              local = world_.local, posted = batches_, number = ++*batches_] {
        next->compute(*cores);
        // This thread sends the replies too, which saves waking another.
        inline_unit unit{self->home_system};
        self->enqueue(
            caf::make_mailbox_element(nullptr, caf::make_message_id(), {}, batch_computed{next}),
            here ? &unit : nullptr);
        unit.run();
        // An engine's next layer often follows at once, and then no thread has to be woken for it.
        if (const auto path = local.lock(); path && here)
          path->poll_briefly([&] { return *posted != number; });
      });
    for (auto& [client, content] : state_->take_outgoing())
      send(world_.paths.at(client.first), msg::send_frame{client.second, std::move(content)});
  }

  host_environment world_;
  std::optional<host_state> state_;
  std::shared_ptr<engine> engine_;
  std::deque<std::pair<msg::change_experts, promise>> changes_;
  std::shared_ptr<std::atomic<std::uint64_t>> batches_ =
      std::make_shared<std::atomic<std::uint64_t>>();
  std::shared_ptr<std::atomic<bool>> stopped_ = std::make_shared<std::atomic<bool>>();
};

} // namespace

host_actor spawn_host(caf::actor_system& system, host_environment environment) {
  return system.spawn<host>(std::move(environment));
}

} // namespace towpath::detail::experts
