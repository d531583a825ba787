#include <towpath/transports/rdma/rail_keeper.hpp>

#include <towpath/core/backoff.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/random.hpp>

#include <algorithm>

namespace towpath::rdma {
namespace {

using namespace std::chrono_literals;

// A channel that has not opened is given up once every rail has failed this often.
constexpr std::uint32_t tries_to_open = 3;

class rail_dialer final : public rail_keeper {
public:
  explicit rail_dialer(context channel) : channel_(std::move(channel)) { plans_.emplace_back(); }

  result<time_point> advance(time_point now) override {
    auto next = never;
    for (auto& each : plans_) {
      if (now >= each.due)
        TOWPATH_CHECK(
            each.offered
                ? on_failed(each,
                            {errc::timeout, "the peer did not send its RDMA endpoint in time"}, now)
                : offer(each, now));
      next = std::min(next, each.due);
    }
    return next;
  }

  status on_message(const side_message& message, time_point now) override {
    if (message.verb == side_verb::cards && agreed_.version == first_version && plans_[0].offered) {
      plan_rails(message);
      return {};
    }
    if (message.verb == side_verb::rail_down)
      channel_.link.detach(message.id, message.failure);
    // An answer may come for an offer that has been given up.
    const auto found = agreed_.version == first_version
                           ? plans_.begin()
                           : std::ranges::find(plans_, message.id, &plan::id);
    if (message.verb != side_verb::answer || found == plans_.end() || !found->offered)
      return {};
    if (agreed_.version == first_version)
      agreed_.exported = message.exported;
    auto ready =
        message.failure.code != errc{} ? message.failure : found->offered->connect(message.from);
    if (ready)
      ready = channel_.link.attach(found->id, std::move(found->offered));
    found->due = never;
    return ready ? ready : on_failed(*found, ready.error(), now);
  }

  void on_proven(rail_id id) override {
    is_open_ = true;
    auto& proven = *std::ranges::find(plans_, id, &plan::id);
    log(proven.was_lost ? log_level::info : log_level::debug, "RDMA goes over {}{}", proven.card,
        proven.was_lost ? " again" : "");
    proven.retry.reset();
  }

  status on_lost(const connection::loss& lost, time_point now) override {
    auto& failed = *std::ranges::find(plans_, lost.id, &plan::id);
    failed.was_lost = failed.was_lost || lost.had_worked;
    return on_failed(failed, lost.reason, now);
  }

  const terms& agreed() const override { return agreed_; }

private:
  /// One rail that the channel should have.
  struct plan {
    card_pair cards;
    /// When to offer it, or to give up on the answer. Never while it is attached.
    time_point due;
    backoff retry{50ms, 30s};
    std::uint32_t failures = 0;
    bool was_lost = false;

    // Of the current try.
    rail_id id{};
    std::string card;
    std::unique_ptr<rail> offered;
  };

  void plan_rails(const side_message& message) {
    agreed_ = {newest_version, message.exported};
    their_addresses_ = message.addresses;
    plans_.clear();
    for (const auto& cards : pair_cards(addresses_of(channel_.cards), their_addresses_,
                                        static_cast<std::size_t>(new_incarnation())))
      plans_.push_back({cards});
  }

  result<std::unique_ptr<rail>> make_rail(const plan& wanted) const {
    const auto& ours = channel_.cards;
    if (agreed_.version == first_version) {
      result<std::unique_ptr<rail>> made = error{};
      for (std::size_t step = 0; step < ours.size() && !made; ++step)
        made = rail::create(
            ours, {.cards = {(wanted.failures + step) % ours.size()}, .one_pair = true}, nullptr);
      return made;
    }
    // Until one rail works, other partners are tried, in case the guess was wrong. After that, a
    // rail waits for its own partner to come back.
    auto cards = wanted.cards;
    cards.remote = (cards.remote + (is_open_ ? 0 : wanted.failures)) % their_addresses_.size();
    return rail::create(ours, {.cards = cards}, &their_addresses_[cards.remote]);
  }

  status offer(plan& wanted, time_point now) {
    wanted.id = rail_id{};
    auto made = make_rail(wanted);
    if (!made)
      return on_failed(wanted, made.error(), now);
    wanted.id = rail_id{++last_id_};
    wanted.offered = std::move(*made);
    wanted.card = wanted.offered->name();
    wanted.due = now + answer_timeout;
    return channel_.tell({.version = agreed_.version,
                          .verb = side_verb::offer,
                          .from = wanted.offered->local(),
                          .id = wanted.id,
                          .card = static_cast<std::uint32_t>(wanted.offered->cards().remote)});
  }

  status on_failed(plan& failed, const error& reason, time_point now) {
    log(log_level::debug, "an RDMA connection has failed: {}", reason.message);
    failed.offered = nullptr;
    failed.due = now + failed.retry.next();
    ++failed.failures;
    const auto is_spent = [](const plan& each) { return each.failures >= tries_to_open; };
    if (!is_open_ && std::ranges::all_of(plans_, is_spent))
      return fail(errc::unreachable, "{} tries to connect failed; the last: {}", tries_to_open,
                  reason.message);
    if (agreed_.version == first_version || failed.id == rail_id{})
      return {};
    return channel_.tell({.version = agreed_.version,
                          .verb = side_verb::rail_down,
                          .failure = reason,
                          .id = failed.id});
  }

  context channel_;
  terms agreed_;
  std::vector<gid> their_addresses_;
  std::vector<plan> plans_;
  std::uint32_t last_id_ = 0;
  bool is_open_ = false;
};

} // namespace

std::unique_ptr<rail_keeper> make_rail_dialer(rail_keeper::context channel) {
  return std::make_unique<rail_dialer>(std::move(channel));
}

} // namespace towpath::rdma
