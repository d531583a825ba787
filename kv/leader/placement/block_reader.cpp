#include <towpath/kv/leader/placement/block_reader.hpp>

#include <towpath/actors/actor_mailbox.hpp>
#include <towpath/actors/service_actor.hpp>
#include <towpath/control/dialer.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/kv/leader/placement/read_plan.hpp>
#include <towpath/transports/transport.hpp>

namespace towpath::kv {
namespace {

// These two come from the transports' threads.
struct link_event {
  enum class kind { ticket, opened, closed };

  kind what{};
  incarnation holder{};
  /// No two attempts of the actor have the same number.
  std::uint64_t attempt = 0;
  std::shared_ptr<transport> path;
  channel_id channel{};
  error reason;
};

struct transfer_ended {
  std::uint64_t read = 0;
  result<transfer_report> report;
};

} // namespace
} // namespace towpath::kv

TOWPATH_LOCAL_MESSAGE(kv::link_event)
TOWPATH_LOCAL_MESSAGE(kv::transfer_ended)

namespace towpath::kv {
namespace {

// A connection takes one of the member's places for clients.
constexpr duration idle_lifetime = std::chrono::seconds{2};
constexpr unsigned blocking_threads = 4;

using reader_interface = reader_actor::extend<msg::event<link_event>, msg::event<transfer_ended>,
                                              msg::event<msg::wakeup>>;

class event_mailer final : public link_events {
public:
  event_mailer(std::shared_ptr<actor_mailbox> mailbox, incarnation holder, std::uint64_t attempt)
      : mailbox_(std::move(mailbox)), holder_(holder), attempt_(attempt) {}

  void on_ticket() override { mailbox_->post(link_event{kind::ticket, holder_, attempt_}); }

  void on_opened(const std::shared_ptr<transport>& path, channel_id channel) override {
    mailbox_->post(link_event{kind::opened, holder_, attempt_, path, channel});
  }

  /// The member tells each of its clients who the members are.
  void on_frame(frame) override {}

  void on_closed(const error& reason) override {
    mailbox_->post(link_event{kind::closed, holder_, attempt_, {}, {}, reason});
  }

private:
  using kind = link_event::kind;

  std::shared_ptr<actor_mailbox> mailbox_;
  incarnation holder_;
  std::uint64_t attempt_;
};

class block_reader final : public service_actor<reader_interface> {
public:
  block_reader(caf::actor_config& config, client_environment world, std::shared_ptr<arena> memory)
      : service_actor(config, "block reader"), world_(std::move(world)), memory_(std::move(memory)),
        dialer_(std::make_shared<dialer>(world_, control::service::kv)) {}

  behavior_type make_behavior() override {
    mailbox_->open(ctrl());
    return {
        [this](const block_read& order) {
          auto reply = make_response_promise<promise>();
          if (const auto begun = guarded([&] { return begin(order, reply); }); !begun)
            reply.deliver(blocks_read{begun.error()});
          settle();
          return reply;
        },
        [this](const link_event& event) {
          on_link_event(event);
          settle();
        },
        [this](const transfer_ended& ended) {
          on_transferred(ended);
          settle();
        },
        [this](msg::wakeup) { settle(); },
    };
  }

  void on_exit() override {
    mailbox_->close();
    for (const auto& [number, work] : reads_)
      work.transfers[work.next]->gate.stop();
    blocking_ = nullptr;
    dialer_->stop();
    links_.clear();
    reads_.clear();
    world_ = {};
    memory_ = nullptr;
  }

private:
  using promise = caf::typed_response_promise<blocks_read>;

  struct link {
    peer_link dialing;
    std::uint64_t attempt = 0;
    dialer::dial_id dial{};
    /// Set while it is open.
    std::shared_ptr<transport> path;
    channel_id channel{};
    time_point used_at;
  };

  /// Its transfers run one after another.
  struct pending_read {
    incarnation holder{};
    time_point deadline;
    promise reply;
    std::vector<std::shared_ptr<transfer_request>> transfers;
    std::size_t next = 0;
    bool is_running = false;
    std::size_t current = 0;
  };

  status begin(const block_read& order, const promise& reply) {
    TOWPATH_TRY(transfers, plan_read(order, *memory_));
    if (!blocking_)
      blocking_ = world_.make_executor(blocking_threads);
    links_.try_emplace(order.from.id, link{peer_link{{{order.from.address}, world_.transports}}});
    reads_.emplace(order.number,
                   pending_read{order.from.id, order.deadline, reply, std::move(transfers)});
    return {};
  }

  void on_link_event(const link_event& event) {
    const auto found = links_.find(event.holder);
    if (found == links_.end() || found->second.attempt != event.attempt)
      return;
    auto& self = found->second;
    self.path = event.path;
    self.channel = event.channel;
    if (event.what == link_event::kind::ticket)
      self.dialing.on_ticket(now());
    else if (event.what == link_event::kind::opened)
      self.dialing.on_opened();
    else
      self.dialing.on_failed(event.reason, now());
  }

  void on_transferred(const transfer_ended& ended) {
    auto& work = reads_.at(ended.read);
    work.is_running = false;
    if (!ended.report)
      return end(ended.read, ended.report.error());
    work.current += ended.report->current;
    const bool is_whole = ended.report->current == work.transfers[work.next]->pages.size();
    if (!is_whole || work.next + 1 == work.transfers.size())
      return end(ended.read, work.current);
    ++work.next;
  }

  void end(std::uint64_t number, result<std::size_t> current) {
    reads_.extract(number).mapped().reply.deliver(blocks_read{std::move(current)});
  }

  void settle() {
    for (auto& [holder, each] : links_)
      dial(holder, each);
    auto wakeup = never;
    for (auto next = reads_.begin(); next != reads_.end();) {
      const auto each = next++;
      wakeup = std::min(wakeup, advance(each->first, each->second));
    }
    std::erase_if(links_, [&](const auto& each) {
      const auto is_for_it = [&each](const auto& read) { return read.second.holder == each.first; };
      const auto& self = each.second;
      const bool is_over = std::ranges::none_of(reads_, is_for_it) &&
                           (!self.path || now() >= self.used_at + idle_lifetime);
      if (is_over)
        dialer_->hang_up(self.dial);
      else if (!self.dialing.failure())
        wakeup = std::min({wakeup, self.dialing.next_wakeup(), now() + idle_lifetime});
      return is_over;
    });
    wake_by(wakeup);
  }

  /// A link that has failed is not tried again, since the sender will find another member.
  void dial(incarnation holder, link& self) {
    if (const auto attempt = self.dialing.failure() ? std::nullopt : self.dialing.advance(now())) {
      dialer_->hang_up(self.dial);
      self.attempt = ++last_attempt_;
      self.dial = dialer_->dial(
          *attempt, std::make_shared<event_mailer>(mailbox_, holder, self.attempt), holder);
    }
  }

  /// Returns when it wants to be looked at again.
  time_point advance(std::uint64_t number, pending_read& work) {
    auto& over = links_.at(work.holder);
    over.used_at = now();
    const auto& transfer = work.transfers[work.next];
    const bool is_late = now() >= work.deadline;
    if (work.is_running) {
      if (is_late)
        transfer->gate.stop();
      return is_late ? never : work.deadline;
    }
    if (const auto& failure = over.dialing.failure(); failure || is_late) {
      end(number, failure.value_or(fail(errc::timeout, "the blocks did not come in time")));
      return never;
    }
    if (over.path) {
      work.is_running = true;
      // The arena has to outlive the transfer, even if this actor does not.
      post_transfer(over.path, over.channel, transfer, *blocking_,
                    [mailbox = mailbox_, number, memory = memory_](result<transfer_report> report) {
                      mailbox->post(transfer_ended{number, std::move(report)});
                    });
    }
    return work.deadline;
  }

  client_environment world_;
  std::shared_ptr<arena> memory_;
  std::shared_ptr<dialer> dialer_;
  std::shared_ptr<actor_mailbox> mailbox_ = std::make_shared<actor_mailbox>();
  /// For a transport whose transfers block. It is made for the first read.
  std::shared_ptr<executor> blocking_;
  std::map<incarnation, link> links_;
  std::uint64_t last_attempt_ = 0;
  std::map<std::uint64_t, pending_read> reads_;
};

} // namespace

reader_actor spawn_block_reader(caf::actor_system& system, client_environment world,
                                std::shared_ptr<arena> memory) {
  return system.spawn<block_reader>(std::move(world), std::move(memory));
}

} // namespace towpath::kv
