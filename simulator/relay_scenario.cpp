#include <towpath/simulator/relay_scenario.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/relay/relay_actor.hpp>
#include <towpath/simulator/scenario_gpu.hpp>
#include <towpath/simulator/simulated_network.hpp>
#include <towpath/transports/cuda/cuda_transport.hpp>

#include <caf/event_based_actor.hpp>

#include <algorithm>
#include <cstring>

namespace towpath::simulator {
namespace {

using namespace std::chrono_literals;
using namespace detail::relay;

constexpr std::size_t actions_per_run = 100;
constexpr std::size_t stages_at_once = 3;
constexpr std::uint64_t pool_bytes = 128 * kib;
constexpr int tickets_per_path = 24;
constexpr auto longest_timeout = 1500ms;
constexpr auto longest_freeze = 800ms;
constexpr std::size_t ended_buffers_watched = 4;
constexpr std::uint8_t poison = 0xee;

struct stage {
  process_id process{};
  incarnation id{};
  std::shared_ptr<relay_mailbox> mailbox =
      std::make_shared<relay_mailbox>(event_delivery::scheduled);
  /// By path. They stand in for the control port.
  std::map<std::string, std::vector<channel_ticket>> tickets;
};

struct watched {
  std::shared_ptr<stage> owner;
  operation_facts facts;
  time_point submitted;
  std::vector<std::uint8_t> bytes;
  /// For a get, what every byte should be.
  std::optional<std::uint8_t> expected;
  /// Set if the bytes are on the GPU.
  std::shared_ptr<scenario_gpu::late_write> written;

  gpu::access way() const { return written ? written->after : gpu::access{}; }

  bool is_all(std::uint8_t value) const {
    return bytes.empty() ||
           (bytes[0] == value && std::memcmp(bytes.data(), &bytes[1], bytes.size() - 1) == 0);
  }
};

void stock_tickets(caf::event_based_actor* self, const transport_actor& io,
                   const transport_user& user, const std::shared_ptr<stage>& owner,
                   const std::string& path) {
  for (int count = 0; count < tickets_per_path; ++count)
    self->request(io, caf::infinite, msg::invite{user})
        .then([owner, path](const msg::invited& made) {
          owner->tickets[path].push_back(*made.ticket);
        });
}

class scenario : public std::enable_shared_from_this<scenario> {
public:
  scenario(simulation& run, bool with_gpus)
      : run_(run), network_(std::make_shared<simulated_network>(run)) {
    if (with_gpus)
      gpu_.emplace(run);
  }

  ~scenario() {
    for (const auto& [id, each] : *directory_)
      each->mailbox->close();
  }

  result<relay_scenario_counts> play() {
    run_.add_check("the relay's promises", [self = shared_from_this()] { return self->check(); });
    while (stages_.size() < stages_at_once)
      stages_.push_back(start_stage());
    for (std::size_t done = 0; done < actions_per_run; ++done) {
      if (run_.chance(0.6))
        TOWPATH_CHECK(run_.run_for(run_.random_time(60ms)));
      act();
    }
    TOWPATH_CHECK(
        run_.run_for(longest_freeze + longest_timeout + run_.faults().longest_delay + 1ms));
    for (const auto& each : stages_)
      audit(*each, true);
    TOWPATH_CHECK(run_.run_for(1ms));
    TOWPATH_CHECK(check_untouched(ended_.size()));
    return counts_;
  }

private:
  std::shared_ptr<stage> start_stage() {
    auto made =
        std::make_shared<stage>(stage{run_.new_process(), incarnation{directory_->size() + 1}});
    relay_environment world{.memory = *arena::create(pool_bytes, 1, made->id),
                            .mailbox = made->mailbox,
                            .copier = run_.make_executor(made->process),
                            .connector = run_.make_executor(made->process)};
    world.attach = [directory = directory_](const relay_metadata& sender, const std::string& path,
                                            duration) -> result<channel_ticket> {
      auto& stock = directory->at(sender.sender)->tickets[path];
      if (stock.empty())
        return fail(errc::unreachable, "the sender does not answer");
      auto ticket = stock.back();
      stock.pop_back();
      return ticket;
    };
    for (const auto* name : {"fast", "slow"}) {
      auto carrier = network_->make_transport(made->process, {.exported = world.memory});
      if (gpu_ && world.paths.empty())
        carrier = cuda::over_channels(carrier, gpu_->port(), {});
      world.paths.push_back(
          {name, carrier,
           spawn_io_actor(run_.system(), carrier, run_.make_executor(made->process),
                          event_delivery::scheduled)});
      run_.assign(world.paths.back().io, made->process);
    }
    const auto relay = spawn_relay(run_.system(), world);
    run_.assign(relay, made->process);
    for (const auto& path : world.paths)
      run_.system().spawn(stock_tickets, path.io, transport_user{relay}, made, path.name);
    directory_->emplace(made->id, made);
    return made;
  }

  void act() {
    auto& chosen = stages_[run_.random(stages_.size())];
    const auto roll = run_.random(100);
    if (roll < 36 || offers_.empty()) {
      put(chosen);
    } else if (roll < 80) {
      get(chosen);
    } else if (roll < 85 && !live_.empty()) {
      live_.back()->owner->mailbox->post(cancel_order{live_.back()->facts.id});
    } else if (roll < 89) {
      chosen->mailbox->post(
          drain_order{std::to_string(run_.random(4)), {}, std::make_shared<relay_completion>()});
    } else if (roll < 92) {
      run_.freeze(chosen->process);
      run_.after(run_.random_time(longest_freeze),
                 [&run = run_, process = chosen->process] { run.thaw(process); });
    } else if (roll < 93) {
      run_.kill(chosen->process);
      chosen = start_stage();
    } else if (roll < 97) {
      network_->break_a_channel(
          fail(run_.chance(0.7) ? errc::io : errc::unreachable, "an injected failure"));
    } else {
      audit(*chosen, false);
    }
  }

  std::shared_ptr<watched> watch(const std::shared_ptr<stage>& owner, std::size_t size,
                                 std::uint8_t fill) {
    const auto timeout = run_.random_time(run_.chance(0.2) ? duration{50ms} : longest_timeout);
    auto made = live_.emplace_back(std::make_shared<watched>(watched{
        owner,
        {++last_id_, std::to_string(run_.random(4)), timeout, std::make_shared<relay_completion>()},
        run_.now(),
        std::vector<std::uint8_t>(size, fill)}));
    if (gpu_ && run_.chance(0.75))
      made->written = gpu_->write_late(made->bytes);
    return made;
  }

  /// Two tensors, so that one can end after the other has.
  static std::vector<tensor_view> halves_of(watched& work) {
    const auto half = std::ssize(work.bytes) / 2;
    std::vector halves{tensor_view::contiguous(work.bytes.data(), dtype::u8, {half}),
                       tensor_view::contiguous(work.bytes.data() + half, dtype::u8, {half})};
    for (auto& each : halves)
      each = work.written ? simulated_gpus::on_gpu(each) : each;
    return halves;
  }

  void put(const std::shared_ptr<stage>& sender) {
    const auto size =
        2 * (run_.chance(0.3) ? run_.random(64)
                              : 17 * kib + run_.random(run_.chance(0.9) ? 8 * kib : 60 * kib));
    const auto fill = static_cast<std::uint8_t>(1 + last_id_ % 200);
    const auto work = watch(sender, size, fill);
    const tensor_description half{dtype::u8, {static_cast<std::int64_t>(size / 2)}};
    offers_.emplace_back(relay_metadata{"simulated", sender->id, work->facts.id, 7, {half, half}},
                         fill);
    sender->mailbox->post(put_order{work->facts,
                                    7,
                                    halves_of(*work),
                                    {},
                                    run_.chance(0.8) ? 1U : 2U,
                                    run_.chance(0.25),
                                    portable_copy_kernels,
                                    work->way()});
  }

  void get(const std::shared_ptr<stage>& receiver) {
    const auto& [metadata, fill] =
        offers_[offers_.size() - 1 - run_.random(std::min<std::size_t>(offers_.size(), 2))];
    const auto work = watch(receiver, metadata.bytes(), 0);
    work->expected = fill;
    receiver->mailbox->post(get_order{work->facts, metadata, halves_of(*work), false,
                                      portable_copy_kernels, work->way()});
  }

  void audit(const stage& audited, bool at_rest) {
    audited.mailbox->post(report_order{{}, [&run = run_, at_rest](const relay_report& report) {
                                         if (!report.audit)
                                           run.violate("bounded: " + report.audit.error().message);
                                         if (at_rest && report.used_bytes + report.operations != 0)
                                           run.violate(fmt::format(
                                               "nothing leaks: {} bytes and {} operations are left",
                                               report.used_bytes, report.operations));
                                       }});
  }

  status check() {
    for (auto next = live_.begin(); next != live_.end();) {
      auto& work = **next;
      const auto process = work.owner->process;
      if (work.facts.completion->reached(relay_step::ended)) {
        TOWPATH_CHECK(on_ended(work));
        ended_.push_back(*next);
        next = live_.erase(next);
      } else if (run_.state_of(process) == process_state::running &&
                 run_.now() >
                     std::max(work.submitted, run_.state_since(process)) + work.facts.timeout) {
        return fail(errc::internal, "operation {} is past its deadline", work.facts.id);
      } else {
        ++next;
      }
    }
    return check_untouched(ended_buffers_watched);
  }

  status on_ended(watched& work) {
    const auto outcome = work.facts.completion->outcome();
    if (work.written)
      static_cast<void>(work.written->queue->drain());
    run_.note(fmt::format("operation {} ends: {}", work.facts.id,
                          outcome ? "ok" : outcome.error().message));
    if (outcome && work.expected && !work.is_all(*work.expected))
      return fail(errc::internal, "right bytes or none: get {} has wrong bytes", work.facts.id);
    counts_.verified_gets += outcome && work.expected ? 1 : 0;
    counts_.failures += outcome ? 0 : 1;
    std::ranges::fill(work.bytes, poison);
    return {};
  }

  status check_untouched(std::size_t newest) const {
    for (const auto& work : std::span{ended_}.last(std::min(newest, ended_.size())))
      if (run_.state_of(work->owner->process) != process_state::dead && !work->is_all(poison))
        return fail(errc::internal, "ended means untouched: operation {} was written to",
                    work->facts.id);
    return {};
  }

  simulation& run_;
  std::shared_ptr<simulated_network> network_;
  std::optional<scenario_gpu> gpu_;
  std::shared_ptr<std::map<incarnation, std::shared_ptr<stage>>> directory_ =
      std::make_shared<std::map<incarnation, std::shared_ptr<stage>>>();
  std::vector<std::shared_ptr<stage>> stages_;
  std::vector<std::pair<relay_metadata, std::uint8_t>> offers_;
  std::vector<std::shared_ptr<watched>> live_;
  std::vector<std::shared_ptr<watched>> ended_;
  operation_id last_id_ = 0;
  relay_scenario_counts counts_;
};

} // namespace

result<relay_scenario_counts> run_relay_scenario(simulation& run, bool with_gpus) {
  return std::make_shared<scenario>(run, with_gpus)->play();
}

} // namespace towpath::simulator
