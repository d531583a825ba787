#include <towpath/transports/rdma/rail_keeper.hpp>

#include <towpath/core/fail.hpp>

namespace towpath::rdma {
namespace {

class rail_host final : public rail_keeper {
public:
  rail_host(context channel, remote_arena exported)
      : channel_(std::move(channel)), exported_(std::move(exported)) {}

  result<time_point> advance(time_point now) override {
    if (now >= give_up_at_)
      return fail(errc::timeout, "the peer did not send its RDMA endpoint in time");
    return give_up_at_;
  }

  status on_message(const side_message& message, time_point now) override {
    if (message.verb == side_verb::rail_down)
      channel_.link.detach(message.id, message.failure);
    if (message.verb != side_verb::offer || (is_open() && message.version != newest_version))
      return {};
    if (!is_open())
      give_up_at_ = now + answer_timeout;
    if (message.version == newest_version)
      return answer(message, message.id, message.card, exported_);
    if (message.newest < newest_version)
      return answer_first_version(message);
    agreed_.version = newest_version;
    return channel_.tell({.version = newest_version,
                          .verb = side_verb::cards,
                          .exported = exported_,
                          .addresses = addresses_of(channel_.cards)});
  }

  void on_proven(rail_id) override { give_up_at_ = never; }

  status on_lost(const connection::loss& lost, time_point) override {
    if (agreed_.version == first_version)
      return {};
    return channel_.tell({.version = agreed_.version,
                          .verb = side_verb::rail_down,
                          .failure = lost.reason,
                          .id = lost.id});
  }

  const terms& agreed() const override { return agreed_; }

private:
  bool is_open() const { return give_up_at_ == never; }

  /// Such a dialer knows of one card, and each of its offers replaces the last.
  status answer_first_version(const side_message& offer) {
    channel_.link.detach(rail_id{offers_}, {errc::io, "the peer has offered a new connection"});
    const auto best = pair_cards({&offer.from.frames.address, 1}, addresses_of(channel_.cards), 0);
    const auto card = (best[0].remote + offers_++) % channel_.cards.size();
    auto exported = exported_;
    for (auto* place : {&exported.bytes, &exported.guards})
      if (!place->keys.empty())
        place->keys = key_list(1, place->keys[card]);
    return answer(offer, rail_id{offers_}, card, exported);
  }

  status answer(const side_message& offer, rail_id id, std::size_t card,
                const remote_arena& exported) {
    if (card >= channel_.cards.size())
      return fail(errc::protocol, "the peer has asked for an RDMA card that does not exist");
    const auto ours = connect(offer, id, card);
    return channel_.tell({.version = offer.version,
                          .verb = side_verb::answer,
                          .failure = ours ? error{errc{}} : ours.error(),
                          .from = ours ? *ours : rail_end{},
                          .exported = exported,
                          .id = id});
  }

  result<rail_end> connect(const side_message& offer, rail_id id, std::size_t card) const {
    TOWPATH_TRY(made, rail::create(channel_.cards, {{card}, true, offer.version == first_version},
                                   &offer.from.frames.address));
    TOWPATH_CHECK(made->connect(offer.from));
    const auto ours = made->local();
    TOWPATH_CHECK(channel_.link.attach(id, std::move(made)));
    return ours;
  }

  context channel_;
  remote_arena exported_;
  terms agreed_;
  time_point give_up_at_ = steady_clock::now() + answer_timeout;
  std::uint32_t offers_ = 0;
};

} // namespace

std::unique_ptr<rail_keeper> make_rail_host(rail_keeper::context channel, remote_arena exported) {
  return std::make_unique<rail_host>(std::move(channel), std::move(exported));
}

} // namespace towpath::rdma
