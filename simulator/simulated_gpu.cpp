#include <towpath/simulator/simulated_gpu.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/simulator/host_machine.hpp>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <random>
#include <thread>

namespace towpath::simulator {

using gpu::address;

struct simulated_gpus::world {
  enum class work_kind { other, kernel, bus_copy };

  struct queued_work {
    /// Says whether it could run.
    std::function<bool()> run;
    work_kind kind;
  };

  struct queue {
    std::deque<queued_work> work;
    std::uint64_t done = 0;
    /// The count of what was done before the first failure since the last drain.
    std::optional<std::uint64_t> failed_after;
    bool held = false;
  };

  /// What the two ends of a communicator share.
  struct pair {
    int joined = 0;
    /// The send that is at the head of its stream, until it has been received.
    std::optional<std::span<const std::byte>> offered;
    std::uint64_t received = 0;
  };

  bool chance(double probability) { return std::bernoulli_distribution{probability}(random); }

  status maybe_fail() {
    return chance(faults.error) ? fail(errc::io, "an injected error failed a GPU's call")
                                : status{};
  }

  /// Runs the next work of any one stream.
  bool step() {
    std::vector<queue*> ready;
    for (const auto& [handle, each] : queues)
      if (!each->work.empty() && !each->held)
        ready.push_back(each.get());
    if (ready.empty())
      return false;
    auto& chosen = *ready[random() % ready.size()];
    host_machine::pinned = &pinned;
    try {
      // As on a GPU, nothing runs after a failure.
      if (!chosen.failed_after && !chosen.work.front().run())
        return false;
    } catch (const host_machine::illegal_address&) {
      chosen.failed_after = chosen.failed_after.value_or(chosen.done);
    }
    const auto is_next = [&](work_kind kind) {
      return std::ranges::any_of(ready,
                                 [kind](auto* each) { return each->work.front().kind == kind; });
    };
    if (chosen.work.front().kind != work_kind::other && is_next(work_kind::kernel) &&
        is_next(work_kind::bus_copy))
      ++counted.overlaps;
    chosen.work.pop_front();
    ++chosen.done;
    --counted.queued;
    return true;
  }

  /// Whether the first `count` of a stream's work have run.
  result<bool> reach(const queue& awaited, std::uint64_t count, bool blocks) {
    std::unique_lock lock{mutex};
    while (awaited.done < count && (blocks || chance(0.7)))
      if (!step()) {
        lock.unlock();
        std::this_thread::yield();
        lock.lock();
      }
    if (awaited.done >= count && awaited.failed_after.value_or(count) < count)
      return fail(errc::io, "a GPU's work has failed");
    return awaited.done >= count;
  }

  status enqueue(queue& into, std::function<bool()> work, std::size_t* counter = nullptr,
                 work_kind kind = work_kind::other) {
    const std::lock_guard lock{mutex};
    TOWPATH_CHECK(maybe_fail());
    if (counter != nullptr)
      ++*counter;
    if (chance(faults.error))
      work = []() -> bool { throw host_machine::illegal_address{}; };
    into.work.push_back({std::move(work), kind});
    ++counted.queued;
    return {};
  }

  std::mutex mutex;
  std::mt19937_64 random;
  traits faults;
  counters counted;
  bool sends_held = false;
  bool pins_held = false;
  std::condition_variable pins_freed;
  std::uint64_t last_number = 0;
  std::map<std::uintptr_t, std::shared_ptr<queue>> queues;
  std::map<address, address> pinned;
  std::map<address, std::uint64_t> allocations;
  /// Both kinds of memory, by their first address.
  std::map<address, gpu::allocation> described;
  /// By first address, their ends.
  std::map<address, address> file_buffers;
  std::map<std::vector<std::byte>, std::shared_ptr<pair>> pairs;
};

namespace {

using world = simulated_gpus::world;
using world_ptr = std::shared_ptr<world>;

template <class T>
std::vector<std::byte> bytes_of(const T& value) {
  const auto bytes = std::as_bytes(std::span{&value, 1});
  return {bytes.begin(), bytes.end()};
}

class late_event final : public gpu::event {
public:
  late_event(world_ptr all, std::shared_ptr<world::queue> queue)
      : world_(std::move(all)), queue_(std::move(queue)),
        count_(queue_->done + queue_->work.size()) {}

  result<bool> reached() override { return world_->reach(*queue_, count_, false); }

  status wait() override {
    TOWPATH_CHECK(world_->reach(*queue_, count_, true));
    return {};
  }

  /// Work for another stream, which can run once this is reached.
  std::function<bool()> as_work() const {
    return [queue = std::weak_ptr{queue_}, count = count_] {
      const auto awaited = queue.lock();
      if (awaited && awaited->failed_after.value_or(count) < count)
        throw host_machine::illegal_address{};
      return !awaited || awaited->done >= count;
    };
  }

private:
  world_ptr world_;
  std::shared_ptr<world::queue> queue_;
  std::uint64_t count_;
};

result<std::shared_ptr<gpu::event>> record(const world_ptr& all, std::uintptr_t handle) {
  const std::lock_guard lock{all->mutex};
  TOWPATH_CHECK(all->maybe_fail());
  const auto found = all->queues.find(handle);
  if (found == all->queues.end())
    return fail(errc::io, "there is no such stream");
  return std::shared_ptr<gpu::event>{std::make_shared<late_event>(all, found->second)};
}

class late_stream final : public gpu::stream {
public:
  late_stream(world_ptr all, gpu::priority rank) : world_(std::move(all)), rank_(rank) {
    const std::lock_guard lock{world_->mutex};
    handle_ = ++world_->last_number;
    world_->queues.emplace(handle_, queue_);
  }

  ~late_stream() override {
    const std::lock_guard lock{world_->mutex};
    world_->queues.erase(handle_);
  }

  std::uintptr_t handle() const override { return handle_; }

  status copy(address to, address from, std::size_t size) override {
    return queue_copy({to, from, size, 1, size, size});
  }

  status copy_rows(const gpu::row_copy& rows) override {
    if (std::min(rows.to_pitch, rows.from_pitch) < rows.width ||
        std::max(rows.to_pitch, rows.from_pitch) > gpu::row_copy::max_pitch || rows.rows == 0)
      return fail(errc::io, "a GPU cannot copy rows with this pitch");
    return queue_copy(rows);
  }

  status launch(const gpu::job& work) override {
    TOWPATH_CHECK(compute(work, world_->counted.launches));
    const std::lock_guard lock{world_->mutex};
    auto& counted = world_->counted;
    counted.high_priority_launches += rank_ == gpu::priority::high ? 1 : 0;
    counted.max_blocks = std::max<std::size_t>(counted.max_blocks, gpu::shape_of(work).blocks);
    return {};
  }

  status multiply(const gpu::matrix_product& product) override {
    return compute(product, world_->counted.products);
  }

  status wait_for(gpu::event& point) override {
    return enqueue(static_cast<late_event&>(point).as_work());
  }

  result<std::shared_ptr<gpu::event>> record() override {
    return simulator::record(world_, handle_);
  }

  status drain() override {
    std::unique_lock lock{world_->mutex};
    late_event end{world_, queue_};
    lock.unlock();
    auto outcome = end.wait();
    lock.lock();
    queue_->failed_after.reset();
    return outcome;
  }

  status enqueue(std::function<bool()> work, std::size_t* counter = nullptr) {
    return world_->enqueue(*queue_, std::move(work), counter);
  }

private:
  template <class Work>
  status compute(const Work& work, std::size_t& counter) {
    const auto run = [work, all = world_.get()] {
      host_machine::bus_bytes = 0;
      host_machine::run(work);
      all->counted.kernel_bus_bytes += host_machine::bus_bytes;
      return true;
    };
    return world_->enqueue(*queue_, run, &counter, world::work_kind::kernel);
  }

  /// As with CUDA, one copy cannot go on from one pinned range into the next.
  status queue_copy(const gpu::row_copy& rows) {
    const bool crosses = ((rows.to ^ rows.from) & host_machine::gpu_bit) != 0;
    const auto run = [rows, crosses, all = world_.get()] {
      const auto last = rows.rows - 1;
      const auto* from = host_machine::reach(rows.from, last * rows.from_pitch + rows.width);
      auto* to = host_machine::reach(rows.to, last * rows.to_pitch + rows.width);
      for (std::uint64_t row = 0; row <= last; ++row)
        std::copy_n(from + row * rows.from_pitch, rows.width, to + row * rows.to_pitch);
      all->counted.copied_bytes += crosses ? rows.rows * rows.width : 0;
      return true;
    };
    return crosses
               ? world_->enqueue(*queue_, run, &world_->counted.copies, world::work_kind::bus_copy)
               : enqueue(run);
  }

  world_ptr world_;
  gpu::priority rank_;
  std::shared_ptr<world::queue> queue_ = std::make_shared<world::queue>();
  std::uintptr_t handle_ = 0;
};

/// As with NCCL, an end hears nothing of its peer's abort, and goes on waiting.
class late_communicator final : public gpu::communicator {
public:
  late_communicator(world_ptr all, std::shared_ptr<world::pair> ends)
      : world_(std::move(all)), pair_(std::move(ends)) {}

  ~late_communicator() override {
    const std::lock_guard lock{world_->mutex};
    *aborted_ = true;
    pair_->offered.reset();
    ++world_->counted.aborts;
  }

  result<bool> ready() override {
    const std::lock_guard lock{world_->mutex};
    if (!world_->faults.can_connect)
      return fail(errc::io, "these GPUs cannot be connected");
    return pair_->joined == 2 && world_->chance(0.5);
  }

  status send(gpu::stream& queue, address from, std::size_t size) override {
    return static_cast<late_stream&>(queue).enqueue(
        [=, all = world_.get(), ends = pair_, aborted = aborted_, number = ++sent_] {
          if (!*aborted && ends->received < number && !all->sends_held)
            ends->offered.emplace(host_machine::reach(from, size), size);
          return *aborted || ends->received >= number;
        },
        &world_->counted.sends);
  }

  status receive(gpu::stream& queue, address to, std::size_t size) override {
    return static_cast<late_stream&>(queue).enqueue([=, ends = pair_, aborted = aborted_] {
      if (*aborted || !ends->offered)
        return *aborted;
      std::copy_n(ends->offered->data(), std::min(size, ends->offered->size()),
                  host_machine::reach(to, size));
      ends->offered.reset();
      ++ends->received;
      return true;
    });
  }

private:
  world_ptr world_;
  std::shared_ptr<world::pair> pair_;
  std::shared_ptr<bool> aborted_ = std::make_shared<bool>(false);
  std::uint64_t sent_ = 0;
};

/// Moves at most 64 KiB a call.
class short_file final : public gpu::direct_file {
public:
  short_file(world_ptr all, int descriptor) : world_(std::move(all)), descriptor_(descriptor) {}

  std::int64_t read(std::span<std::byte> into, std::uint64_t offset) override {
    return move(::pread, into, offset);
  }

  std::int64_t write(std::span<const std::byte> from, std::uint64_t offset) override {
    return move(::pwrite, from, offset);
  }

private:
  template <class Call>
  std::int64_t move(Call call, std::span<const std::byte> bytes, std::uint64_t offset) {
    const auto where = gpu::address_of(bytes.data());
    const auto size = std::min<std::size_t>(bytes.size(), 65536);
    const std::lock_guard lock{world_->mutex};
    if ((where & host_machine::gpu_bit) != 0) {
      if (!world_->faults.can_read_files)
        return -EIO;
      world_->counted.direct_bytes += size;
      const auto after = world_->file_buffers.upper_bound(where);
      if (after == world_->file_buffers.begin() || where + size > std::prev(after)->second)
        world_->counted.unregistered_bytes += size;
    }
    const auto moved = call(descriptor_, gpu::pointer_to(where & ~host_machine::gpu_bit), size,
                            static_cast<off_t>(offset));
    return moved < 0 ? -errno : moved;
  }

  world_ptr world_;
  int descriptor_;
};

class simulated_gpu final : public gpu::device {
public:
  simulated_gpu(world_ptr all, int index) : world_(std::move(all)), index_(index) {}

  int compute_capability() const override { return traits().compute_capability; }

  std::string bus_id() const override { return fmt::format("0000:0{}:00.0", index_ + 1); }

  result<std::unique_ptr<gpu::stream>> make_stream(gpu::priority rank) override {
    return std::unique_ptr<gpu::stream>{std::make_unique<late_stream>(world_, rank)};
  }

  result<std::shared_ptr<gpu::event>> record_on(std::uintptr_t caller_stream) override {
    return record(world_, caller_stream);
  }

  result<gpu::memory> allocate(std::size_t size) override {
    if (!traits().can_allocate)
      return fail(errc::out_of_memory, "the GPU's memory is full");
    TOWPATH_TRY(made, take_memory(size));
    made.start |= host_machine::gpu_bit;
    return enter(&world::allocations, made, size);
  }

  result<gpu::memory> allocate_pinned(std::size_t size) override {
    TOWPATH_TRY(made, take_memory(size));
    return enter(&world::pinned, made, made.start + size);
  }

  result<gpu::memory> pin(std::span<std::byte> pages) override {
    std::unique_lock lock{world_->mutex};
    ++world_->counted.pins;
    world_->pins_freed.wait(lock, [this] { return !world_->pins_held; });
    if (!world_->faults.can_pin)
      return fail(errc::out_of_memory, "this memory cannot be pinned");
    const auto start = gpu::address_of(pages.data());
    const auto size = pages.size();
    lock.unlock();
    const auto entered = enter(&world::pinned, {start, size}, start + size);
    lock.lock();
    world_->counted.pinned_bytes += size;
    const auto unpin = [all = world_, entry = entered.owner, size](void*) mutable {
      entry = nullptr;
      const std::lock_guard leaving{all->mutex};
      all->counted.pinned_bytes -= size;
    };
    return gpu::memory{start, size, {nullptr, unpin}};
  }

  result<gpu::allocation> allocation_of(address inside) override {
    const std::lock_guard lock{world_->mutex};
    const auto after = world_->described.upper_bound(inside);
    if (after == world_->described.begin() || !std::prev(after)->second.covers(inside, 1))
      return fail(errc::not_found, "the memory is neither a GPU's own nor pinned");
    return std::prev(after)->second;
  }

  /// Memory from `on_gpu` is in no allocation, and is shared as if it began one.
  result<gpu::shared_allocation> share(address inside) override {
    const std::lock_guard lock{world_->mutex};
    if (!world_->faults.can_share)
      return fail(errc::io, "this memory cannot be shared");
    std::pair<address, std::uint64_t> whole{inside, std::uint64_t{1} << 30U};
    if (const auto after = world_->allocations.upper_bound(inside);
        after != world_->allocations.begin() &&
        inside < std::prev(after)->first + std::prev(after)->second)
      whole = *std::prev(after);
    return gpu::shared_allocation{whole.first, whole.second, bytes_of(whole)};
  }

  result<gpu::memory> open_shared(std::span<const std::byte> key) override {
    std::array<std::uint64_t, 2> whole{};
    std::memcpy(whole.data(), key.data(), std::min(key.size(), sizeof whole));
    const std::lock_guard lock{world_->mutex};
    TOWPATH_CHECK(world_->maybe_fail());
    ++world_->counted.shares_opened;
    return gpu::memory{whole[0], whole[1], {nullptr, [all = world_](void*) {
                                              const std::lock_guard closing{all->mutex};
                                              ++all->counted.shares_closed;
                                            }}};
  }

  result<gpu::dma_buffer> export_dma_buffer(address, std::size_t) override {
    return fail(errc::not_implemented, "a simulated GPU has no dma-buf");
  }

  result<std::vector<std::byte>> new_communicator_id() override {
    const std::lock_guard lock{world_->mutex};
    return bytes_of(++world_->last_number);
  }

  result<std::unique_ptr<gpu::communicator>> connect(std::span<const std::byte> id, int) override {
    const std::lock_guard lock{world_->mutex};
    auto& ends = world_->pairs[{id.begin(), id.end()}];
    ends = ends ? ends : std::make_shared<world::pair>();
    ++ends->joined;
    return std::unique_ptr<gpu::communicator>{std::make_unique<late_communicator>(world_, ends)};
  }

  result<std::unique_ptr<gpu::direct_file>> open_file(int descriptor) override {
    const std::lock_guard lock{world_->mutex};
    ++world_->counted.files_opened;
    return std::unique_ptr<gpu::direct_file>{std::make_unique<short_file>(world_, descriptor)};
  }

  result<gpu::memory> register_for_files(const gpu::memory& buffer) override {
    const std::lock_guard lock{world_->mutex};
    ++world_->counted.file_buffers;
    world_->file_buffers[buffer.start] = buffer.start + buffer.size;
    const auto release = [all = world_, buffer](void*) {
      const std::lock_guard leaving{all->mutex};
      all->file_buffers.erase(buffer.start);
    };
    return gpu::memory{buffer.start, buffer.size, {nullptr, release}};
  }

private:
  simulated_gpus::traits traits() const {
    const std::lock_guard lock{world_->mutex};
    return world_->faults;
  }

  result<gpu::memory> take_memory(std::size_t size) {
    const std::lock_guard lock{world_->mutex};
    TOWPATH_CHECK(world_->maybe_fail());
    static constexpr std::align_val_t page{4096};
    auto* bytes = ::operator new(size, page);
    std::memset(bytes, 0xcd, size);
    return gpu::memory{
        gpu::address_of(bytes), size, {bytes, [](void* used) { ::operator delete(used, page); }}};
  }

  /// Lists `memory` in a table for as long as it lives.
  gpu::memory enter(std::map<address, std::uint64_t> world::*table, const gpu::memory& memory,
                    std::uint64_t value) {
    const std::lock_guard lock{world_->mutex};
    ((*world_).*table)[memory.start] = value;
    world_->described[memory.start] = {memory.start, memory.size, ++world_->last_number,
                                       table == &world::pinned};
    return {memory.start, memory.size, {nullptr, [all = world_, table, memory](void*) {
                                          const std::lock_guard leaving{all->mutex};
                                          ((*all).*table).erase(memory.start);
                                          all->described.erase(memory.start);
                                        }}};
  }

  world_ptr world_;
  int index_;
};

} // namespace

simulated_gpus::simulated_gpus(std::uint64_t seed) : world_(std::make_shared<world>()) {
  world_->random.seed(seed);
  world_->queues.emplace(0, std::make_shared<world::queue>());
}

result<std::shared_ptr<gpu::device>> simulated_gpus::open(int index) {
  if (index != 0 && index != 1)
    return fail(errc::invalid_argument, "there is no GPU {}; this process sees 2", index);
  return std::shared_ptr<gpu::device>{std::make_shared<simulated_gpu>(world_, index)};
}

void simulated_gpus::set(const traits& wanted) {
  const std::lock_guard lock{world_->mutex};
  world_->faults = wanted;
}

simulated_gpus::counters simulated_gpus::count() const {
  const std::lock_guard lock{world_->mutex};
  return world_->counted;
}

void simulated_gpus::hold(std::uintptr_t stream, bool held) {
  const std::lock_guard lock{world_->mutex};
  (stream == 0 ? world_->sends_held : world_->queues.at(stream)->held) = held;
}

void simulated_gpus::hold_pins(bool held) {
  const std::lock_guard lock{world_->mutex};
  world_->pins_held = held;
  world_->pins_freed.notify_all();
}

status simulated_gpus::enqueue(std::uintptr_t stream, std::function<bool()> work) {
  std::unique_lock lock{world_->mutex};
  const auto queue = world_->queues.at(stream);
  lock.unlock();
  return world_->enqueue(*queue, std::move(work));
}

address simulated_gpus::on_gpu(const void* memory) {
  return gpu::address_of(memory) | host_machine::gpu_bit;
}

tensor_view simulated_gpus::on_gpu(tensor_view tensor) {
  tensor.data = gpu::pointer_to(on_gpu(tensor.data));
  tensor.device = {device_kind::cuda};
  return tensor;
}

} // namespace towpath::simulator
