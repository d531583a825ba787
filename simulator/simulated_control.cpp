#include <towpath/simulator/simulated_control.hpp>

#include <towpath/core/fail.hpp>

namespace towpath::simulator {

struct simulated_control::connection : std::enable_shared_from_this<connection> {
  connection(std::shared_ptr<simulated_control> in, process_id from, std::string at, port to)
      : plane(std::move(in)), caller(from), address(std::move(at)), peer(std::move(to)),
        id(control::caller_id{++plane->last_number_}) {}

  std::shared_ptr<simulated_control> plane;
  process_id caller;
  std::string address;
  port peer;
  control::caller_id id;
  bool is_closed = false;
  /// What has yet to reach the peer, in order.
  std::deque<std::function<void()>> unsent;
  std::map<std::uint64_t, control::responder> awaited;

  simulation& run() const { return plane->run_; }
  bool is_cut() const { return plane->network_->is_cut(caller, peer.owner); }
  bool has_peer() const {
    return peer.serve.on_call && run().state_of(peer.owner) != process_state::dead;
  }

  void call(control::request request, duration timeout, control::responder then) {
    const auto number = ++plane->last_number_;
    awaited.emplace(number, std::move(then));
    answer_after(timeout, number, fail(errc::timeout, "it does not answer"));
    if (is_cut())
      return;
    if (!has_peer())
      return answer(number, fail(errc::unreachable, "the connection was refused"));
    if (!loses_message())
      send([this, number, request = std::move(request)] { arrive(number, request); });
  }

  void arrive(std::uint64_t number, const control::request& request) {
    const auto respond = [self = shared_from_this(), number](result<control::reply> reply) {
      if (!self->is_cut() && !self->loses_message())
        self->answer(number, std::move(reply));
    };
    peer.serve.on_call({request, control::responder{respond}, id});
  }

  bool loses_message() {
    if (!is_closed && plane->network_->loses_message(caller, peer.owner))
      close(fail(errc::peer_lost, "it closed the connection"));
    return is_closed;
  }

  void close(const error& reason) {
    if (std::exchange(is_closed, true))
      return;
    for (const auto& [number, then] : awaited)
      answer(number, reason);
    if (peer.serve.on_lost)
      send([this] { peer.serve.on_lost({id}); });
  }

  void send(std::function<void()> arrival) {
    unsent.push_back(std::move(arrival));
    const auto take_turn = [self = shared_from_this()] {
      const auto next = std::move(self->unsent.front());
      self->unsent.pop_front();
      next();
    };
    run().after(run().injected_delay(), take_turn, peer.owner);
  }

  void answer(std::uint64_t number, result<control::reply> reply) {
    answer_after(run().injected_delay(), number, std::move(reply));
  }

  void answer_after(duration delay, std::uint64_t number, result<control::reply> reply) {
    const auto deliver = [self = shared_from_this(), number, reply = std::move(reply)] {
      if (const auto ended = self->awaited.extract(number))
        ended.mapped()(reply ? reply : about(self->address, reply.error()));
    };
    run().after(delay, deliver, caller);
  }
};

class simulated_control::client final : public control_client {
public:
  client(std::shared_ptr<simulated_control> plane, process_id owner)
      : plane_(std::move(plane)), owner_(owner) {}

  ~client() override {
    for (const auto& [address, each] : connections_)
      each->close(fail(errc::cancelled, "the client was closed"));
  }

  void call(const std::string& address, control::request request, duration timeout,
            control::responder then) override {
    auto& open = connections_[address];
    if (open && !open->has_peer())
      open->close(fail(errc::peer_lost, "it closed the connection"));
    if (!open || open->is_closed)
      open = std::make_shared<connection>(plane_, owner_, address, plane_->ports_[address]);
    open->call(std::move(request), timeout, std::move(then));
  }

private:
  std::shared_ptr<simulated_control> plane_;
  process_id owner_;
  std::map<std::string, std::shared_ptr<connection>> connections_;
};

void simulated_control::listen(const std::string& address, process_id owner,
                               control::handler serve) {
  ports_[address] = {owner, std::move(serve)};
}

std::shared_ptr<control_client> simulated_control::make_client(process_id owner) {
  return std::make_shared<client>(shared_from_this(), owner);
}

client_environment simulated_control::environment_of(process_id owner,
                                                     std::vector<std::string> transports) {
  return {[&run = run_] { return run.now(); }, make_client(owner),
          [network = network_, owner](const std::string&) {
            return network->make_transport(owner, {});
          },
          [&run = run_, owner](unsigned) { return run.make_executor(owner); },
          std::move(transports)};
}

} // namespace towpath::simulator
