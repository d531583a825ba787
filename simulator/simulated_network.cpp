#include <towpath/simulator/simulated_network.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/transports/staging.hpp>

namespace towpath::simulator {
namespace {

constexpr auto ticket_lifetime = std::chrono::seconds{10};
constexpr std::uint64_t first_exposed_region = arena_region + 1;

} // namespace

class simulated_network::endpoint final : public transport,
                                          public std::enable_shared_from_this<endpoint> {
public:
  endpoint(const std::shared_ptr<simulated_network>& network, process_id process,
           std::shared_ptr<arena> exported)
      : net_(network), process_(process), exported_(std::move(exported)) {}

  process_id process() const { return process_; }
  transport_events* events() const { return events_.get(); }

  void start(std::shared_ptr<transport_events> events) override { events_ = std::move(events); }

  void stop() override {
    events_ = nullptr;
    exported_ = nullptr;
    for (auto next = net_->ends_.begin(); next != net_->ends_.end();)
      if (const auto& [id, end] = *next++; end.owner.get() == this)
        net_->let_go(id);
  }

  result<invitation> invite() override {
    const auto channel = add_end(true);
    const auto secret = std::to_string(static_cast<std::uint64_t>(channel));
    net_->tickets_.emplace(secret, channel);
    const auto expire = [net = net_, secret, channel] {
      if (net->tickets_.erase(secret) != 0)
        net->close_end(channel, fail(errc::timeout, "the ticket was not used"));
    };
    net_->run_.after(ticket_lifetime, expire, process_);
    return invitation{channel, {"simulated", "", secret}};
  }

  result<channel_id> dial(const channel_ticket& ticket) override {
    const auto invited = net_->tickets_.extract(ticket.secret);
    if (invited.empty() || !net_->ends_.contains(invited.mapped()))
      return fail(errc::unauthenticated, "the ticket is unknown, used or expired");
    const auto theirs = invited.mapped();
    const auto ours = add_end(false);
    net_->ends_[theirs].peer = ours;
    net_->ends_[ours].peer = theirs;
    net_->ends_[ours].remote = net_->ends_[theirs].owner->exported_;
    net_->ends_[theirs].peer_process = process_;
    net_->ends_[ours].peer_process = net_->ends_[theirs].owner->process_;
    net_->dialed_.emplace(process_, theirs);
    for (const auto end : {theirs, ours})
      net_->deliver(end, [end](transport_events& events) { events.on_opened(end); });
    return ours;
  }

  void close(channel_id channel, const error& reason) override {
    const auto* end = find(channel);
    // An inviter's channel ends only once the dialer has let go of the arena.
    if (end != nullptr)
      net_->close_end(end->inviter && end->peer != channel_id{} ? end->peer : channel, reason);
  }

  status send(channel_id channel, frame content) override {
    const auto* end = find(channel);
    if (end == nullptr)
      return closed_channel();
    if (content.kind == frame_kind::request && net_->injects_error(process_))
      return fail(errc::overloaded, "an injected error refused the request");
    if (net_->on_frame)
      net_->on_frame(content);
    if (net_->loses_message(process_, end->peer_process))
      net_->reset(channel, fail(errc::io, "the connection was reset"));
    if (end->is_reset)
      return {};
    net_->deliver(end->peer, [to = end->peer, content = std::move(content)](
                                 transport_events& events) { events.on_frame(to, content); });
    return {};
  }

  result<transfer_report> transfer(channel_id channel, const transfer_request& request,
                                   const std::function<bool()>& stopped) override {
    const auto* end = find(channel);
    if (end == nullptr || !end->remote)
      return closed_channel();
    TOWPATH_CHECK(check_path(*end));
    auto report = end->remote->transfer(request, stopped);
    // After the copy, since a real failure can leave any of the bytes moved.
    if (net_->injects_error(process_))
      return fail(errc::io, "an injected error failed the transfer");
    return report;
  }

  result<exposure> expose(channel_id, const tensor_view& tensor) override {
    if (gpu::holds(tensor))
      return needs_staging();
    if (!(exported_ && exported_->offset_of(tensor)) && net_->run_.chance(0.3))
      return fail(errc::not_implemented, "this tensor must be staged");
    const auto hold = std::make_shared<tensor_view>(tensor);
    const auto region = first_exposed_region + net_->exposed_.size();
    net_->exposed_.push_back(hold);
    return exposure{{region, 0, tensor.type, tensor.shape, tensor.strides}, hold};
  }

  status pull(channel_id channel, const pull_request& request,
              const std::function<bool()>&) override {
    if (find(channel) == nullptr)
      return closed_channel();
    TOWPATH_CHECK(check_path(*find(channel)));
    const auto source = find_source(*find(channel), request.source);
    // As with shared memory, nothing stops a reader whose source has been withdrawn.
    byte_buffer garbage(source ? 0 : request.range.size(), std::byte{0xdd});
    if (source)
      copy_range(request.destination, *source, request.range, {request.kernels.cached, 1});
    else
      scatter(request.destination, garbage.data(), request.range, {request.kernels.cached, 1});
    return net_->injects_error(process_) ? fail(errc::io, "an injected error failed the transfer")
                                         : status{};
  }

  bool maps_arenas() const override { return true; }

  std::shared_ptr<const arena> peer_arena(channel_id channel) override {
    const auto* end = find(channel);
    return end != nullptr ? end->remote : nullptr;
  }

private:
  std::shared_ptr<const tensor_view> find_source(const channel_end& end,
                                                 const remote_tensor& source) const {
    if (source.region != arena_region)
      return net_->exposed_.at(source.region - first_exposed_region).lock();
    const auto view = end.remote->view_of(source);
    return view ? std::make_shared<tensor_view>(*view) : nullptr;
  }

  status check_path(const channel_end& end) const {
    if (end.is_reset || net_->is_cut(process_, end.peer_process))
      return fail(errc::io, "the data connection has failed");
    return {};
  }

  channel_id add_end(bool inviter) {
    const channel_id channel{++net_->last_channel_};
    net_->ends_.emplace(
        channel,
        channel_end{.owner = shared_from_this(), .inviter = inviter, .peer_process = process_});
    return channel;
  }

  const channel_end* find(channel_id channel) const {
    const auto found = net_->ends_.find(channel);
    return found == net_->ends_.end() ? nullptr : &found->second;
  }

  std::shared_ptr<simulated_network> net_;
  process_id process_;
  std::shared_ptr<arena> exported_;
  std::shared_ptr<transport_events> events_;
};

std::shared_ptr<transport> simulated_network::make_transport(process_id owner,
                                                             const transport_config& config) {
  const auto made = std::make_shared<endpoint>(shared_from_this(), owner, config.exported);
  return wrap ? wrap(made) : made;
}

std::vector<channel_id> simulated_network::channels_dialed_by(process_id dialer) const {
  std::vector<channel_id> channels;
  for (auto [each, last] = dialed_.equal_range(dialer); each != last; ++each)
    channels.push_back(each->second);
  return channels;
}

void simulated_network::break_a_channel(const error& reason) {
  if (ends_.empty())
    return;
  const auto& [id, end] =
      *std::next(ends_.begin(), static_cast<std::ptrdiff_t>(run_.random(ends_.size())));
  if (end.peer != channel_id{})
    reset(id, reason);
}

/// No bytes move from now on, so the inviter may hear of it first.
void simulated_network::reset(channel_id end, const error& reason) {
  for (const auto each : {end, ends_.at(end).peer})
    if (const auto found = ends_.find(each); found != ends_.end()) {
      found->second.is_reset = true;
      close_end(each, reason);
    }
}

void simulated_network::partition(std::set<process_id> side) {
  whole_since_ = !side.empty() ? never : side_.empty() ? whole_since_ : run_.now();
  side_ = std::move(side);
  for (auto& [id, end] : ends_)
    for (; end.held != 0; --end.held)
      take_turn_later(id);
}

void simulated_network::deliver(channel_id to, std::function<void(transport_events&)> event) {
  const auto end = ends_.find(to);
  if (end == ends_.end())
    return;
  end->second.inbox.push_back(std::move(event));
  take_turn_later(to);
}

/// Each turn takes the oldest event, so delays never reorder a channel.
void simulated_network::take_turn_later(channel_id to) {
  const auto take_turn = [self = shared_from_this(), to] {
    const auto reached = self->ends_.find(to);
    if (reached == self->ends_.end())
      return;
    if (self->is_cut(reached->second.owner->process(), reached->second.peer_process)) {
      ++reached->second.held;
      return;
    }
    const auto next = std::move(reached->second.inbox.front());
    reached->second.inbox.pop_front();
    const auto owner = reached->second.owner;
    next(*owner->events());
  };
  run_.after(run_.injected_delay(), take_turn, ends_.at(to).owner->process());
}

void simulated_network::close_end(channel_id end, const error& reason) {
  deliver(end, [this, end, reason](transport_events& events) {
    let_go(end);
    events.on_closed(end, reason);
  });
}

void simulated_network::let_go(channel_id end) {
  const auto gone = ends_.extract(end);
  close_end(gone.mapped().peer,
            fail(errc::peer_lost, "the peer has closed the connection or died"));
}

} // namespace towpath::simulator
