#include <towpath/core/gpu/port.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/unprobed.hpp>
#include <towpath/core/time.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>

#include <algorithm>
#include <atomic>
#include <bit>
#include <thread>

namespace towpath::gpu {
namespace {

using namespace std::chrono_literals;
using opener = std::function<result<std::shared_ptr<port>>(int)>;

constexpr auto spin_time = 200us;
constexpr duration shortest_nap = 50us;
constexpr duration longest_nap = 1ms;

struct machine_state {
  std::mutex mutex;
  std::shared_ptr<platform> gpus = make_cuda_platform();
  std::map<int, std::shared_ptr<port>> ports;
};

/// Never destroyed, since the driver may have gone by then.
machine_state& machine() {
  static auto* const state = new machine_state;
  return *state;
}

result<std::shared_ptr<port>> open_port(int index) {
  auto& state = machine();
  const std::lock_guard lock{state.mutex};
  if (const auto found = state.ports.find(index); found != state.ports.end())
    return found->second;
  TOWPATH_TRY(opened, state.gpus->open(index));
  return state.ports[index] = std::make_shared<port>(opened, index);
}

} // namespace

result<address> kept_buffer::of_size(std::size_t size) {
  if (generations_.empty() || generations_.back().size < size) {
    const auto grown = std::bit_ceil(std::max<std::size_t>(size, 64 * kib));
    TOWPATH_TRY(fresh,
                where_ == kind::pinned ? owner_.allocate_pinned(grown) : owner_.allocate(grown));
    if (where_ == kind::for_files) {
      if (const auto registered = owner_.register_for_files(fresh))
        fresh = *registered;
      else
        note_warning("disk_fallback", "GPU buffer",
                     "reads pass through cuFile's own buffers: " + registered.error().message);
    }
    generations_.push_back(std::move(fresh));
  }
  return generations_.back().start;
}

lane::lane(device& owner, std::unique_ptr<stream> urgent, std::unique_ptr<stream> patient)
    : hardware(owner), queue(std::move(urgent)), background(std::move(patient)),
      staging(owner, kept_buffer::kind::pinned), scratch(owner, kept_buffer::kind::on_device),
      file_scratch(owner, kept_buffer::kind::for_files), table(owner, kept_buffer::kind::pinned),
      table_copy(owner, kept_buffer::kind::on_device) {}

status lane::finish(const status& so_far) const {
  const auto first = background->drain();
  const auto second = queue->drain();
  return !so_far ? so_far : !first ? first : second;
}

result<std::shared_ptr<lane>> port::take_lane() {
  const std::lock_guard lock{mutex_};
  if (idle_.empty()) {
    TOWPATH_TRY(urgent, device_->make_stream(priority::high));
    TOWPATH_TRY(patient, device_->make_stream(priority::low));
    idle_.push_back(std::make_unique<lane>(*device_, std::move(urgent), std::move(patient)));
  }
  auto* taken = idle_.back().release();
  idle_.pop_back();
  return std::shared_ptr<lane>{taken, [self = shared_from_this()](lane* used) {
                                 const std::lock_guard returning{self->mutex_};
                                 self->idle_.emplace_back(used);
                               }};
}

result<std::uintptr_t> port::intake_stream() {
  // Threads that shared one would wait for each other's work.
  static std::atomic<std::size_t> threads{0};
  thread_local const auto mine = threads++;
  const std::lock_guard lock{mutex_};
  auto& intake = intakes_[mine % intakes_.size()];
  if (!intake) {
    TOWPATH_TRY(made, device_->make_stream());
    intake = std::move(made);
  }
  return intake->handle();
}

result<access> port::after(std::uintptr_t caller_stream) {
  access made{shared_from_this()};
  TOWPATH_CHECK(made.add({.device = id(), .stream = caller_stream}));
  return made;
}

status access::add(const tensor_view& tensor) {
  if (!holds(tensor))
    return {};
  if (!way) {
    TOWPATH_TRY(opened, open(tensor.device));
    way = opened;
  }
  if (way->id() != tensor.device)
    return fail(errc::invalid_argument, "the tensors of one call are on GPUs {} and {}",
                way->id().index, tensor.device.index);
  if (std::ranges::count(streams, tensor.stream) != 0)
    return {};
  TOWPATH_TRY(recorded, way->hardware().record_on(tensor.stream));
  ready.push_back(recorded);
  streams.push_back(tensor.stream);
  return {};
}

bool access::is_ready() const {
  return std::ranges::all_of(ready, [](const auto& each) {
    const auto reached = each->reached();
    return reached && *reached;
  });
}

status access::wait_until_ready(const stop_check& stopped) const {
  for (const auto& each : ready)
    TOWPATH_CHECK(poll([&each] { return each->reached(); }, stopped));
  return {};
}

status poll(const std::function<result<bool>()>& done, const stop_check& stopped) {
  for (const auto start = steady_clock::now();;) {
    TOWPATH_TRY(is_done, done());
    if (is_done)
      return {};
    if (stopped && stopped())
      return transfer_stopped();
    // Naps grow with the wait, so that they add little to it and a long one costs little.
    if (const duration waited = steady_clock::now() - start; waited > spin_time)
      std::this_thread::sleep_for(std::clamp(waited / 32, shortest_nap, longest_nap));
  }
}

result<std::shared_ptr<port>> open(device_id where) {
  TOWPATH_TRY(open_index, backend_registry::global().implementation<opener>(
                              {"device", "open", {{"tensor", {.device = where}}}}));
  return open_index(where.index);
}

std::function<std::optional<std::string>()> probe_for(library needed) {
  return [needed]() -> std::optional<std::string> {
    if (scoped_unprobed::is_active())
      return scoped_unprobed::reason;
    std::unique_lock lock{machine().mutex};
    const auto gpus = machine().gpus;
    lock.unlock();
    for (const auto each : {library::driver, needed})
      if (const auto usable = gpus->check(each); !usable)
        return usable.error().message;
    return std::nullopt;
  };
}

backend cuda_backend() {
  auto needs = backend_constraints::on_devices({device_kind::cuda});
  needs.probe = probe_for(library::driver);
  return {.kind = "device",
          .name = "cuda",
          .operations = {{"open", needs}},
          .implementation = opener{open_port}};
}

void replace_platform(std::shared_ptr<platform> fresh) {
  const std::lock_guard lock{machine().mutex};
  machine().ports.clear();
  machine().gpus = std::move(fresh);
}

} // namespace towpath::gpu
