#include <towpath/cli/bench/relay_sender.hpp>

#include <towpath/cli/pattern.hpp>
#include <towpath/core/copy/byte_stream.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/transports/transport.hpp>

#include <csignal>
#include <thread>

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

namespace towpath::cli {

/// A counter that one process raises and the other waits for.
struct shared_counter {
  std::atomic<std::uint32_t> value;
  std::atomic<bool> sleeping;

  void raise() {
    ++value;
    if (sleeping)
      ::syscall(SYS_futex, &value, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }

  /// False after a second with no change.
  bool await_above(std::uint32_t seen) {
    for (const auto limit = steady_clock::now() + std::chrono::microseconds{100};
         value == seen && steady_clock::now() < limit;)
      std::this_thread::yield();
    const timespec second{1, 0};
    sleeping = true;
    if (value == seen)
      ::syscall(SYS_futex, &value, FUTEX_WAIT, seen, &second, nullptr, 0);
    sleeping = false;
    return value != seen;
  }
};

struct relay_sender::mailbox {
  struct letter {
    bool failed;
    std::array<char, 1024> text;
  };

  shared_counter orders;
  int order;
  shared_counter answers;
  /// A put gets two answers, and the second may come before the first is read.
  std::array<letter, 2> letters;
};

namespace {

// Any other order is a put of a kind and an index.
constexpr int abort_order = -1;
constexpr int echo_order = -2;

class echo final : public transport_events {
public:
  explicit echo(transport& path) : path_(path) {}

  void on_opened(channel_id) override {}
  void on_closed(channel_id, const error&) override {}

  void on_frame(channel_id channel, frame content) override {
    static_cast<void>(
        path_.send(channel, {frame_kind::reply, content.call, std::move(content.payload)}));
  }

private:
  transport& path_;
};

class sending_stage {
public:
  explicit sending_stage(relay_sender::mailbox& box) : box_(box) {}

  [[noreturn]] void serve(const relay_options& options) {
    const auto started = start(options);
    reply(started);
    for (std::uint32_t seen = 0; started;)
      if (box_.orders.await_above(seen)) {
        ++seen;
        obey(box_.order);
      }
    ::_exit(1);
  }

private:
  status start(const relay_options& options) {
    constexpr auto words = static_cast<std::int64_t>(relay_tensor_bytes / 8);
    constexpr std::int64_t run = 512;
    TOWPATH_TRY(made, create_relay("auto", options));
    relay_ = std::move(made);
    if (options.device.kind != device_kind::cpu)
      return fill_gpu(options.device);
    TOWPATH_TRY(memory, mapping::anonymous(3 * relay_tensor_count * relay_tensor_bytes));
    memory_ = std::move(memory);
    for (std::size_t index = 0; index < relay_tensor_count; ++index) {
      auto* own = memory_.data() + 3 * index * relay_tensor_bytes;
      auto allocation = relay_->allocate_async(dtype::u64, {words}, default_timeout);
      TOWPATH_CHECK(allocation.wait_for_completion());
      pooled_.push_back(allocation.completion().take_tensors());
      const auto ordinary = tensor_view::contiguous(own, dtype::u64, {words});
      const tensor_view strided{
          own + relay_tensor_bytes, dtype::u64, {words / run, run}, {2 * run, 1}};
      pattern{index}.fill({reinterpret_cast<std::uint64_t*>(own), words});
      for (const auto& copy : {pooled_.back().views[0], strided})
        copy_range(copy, ordinary, {0, relay_tensor_bytes}, {portable_copy_kernels.cached, 1});
      sources_.insert(sources_.end(), {pooled_.back().views[0], ordinary, strided,
                                       *ordinary.slice(0, 0, relay_small_bytes / 8)});
    }
    TOWPATH_TRY(path, make_transport("shm", {.listen = true}));
    echo_ = std::move(path);
    echo_->start(std::make_shared<echo>(*echo_));
    return {};
  }

  status fill_gpu(device_id where) {
    TOWPATH_TRY(way, gpu::open(where));
    TOWPATH_TRY(memory, way->hardware().allocate(relay_gpu_bytes));
    on_gpu_ = memory;
    std::vector<std::uint64_t> words(relay_gpu_bytes / 8);
    pattern{0}.fill(words);
    const auto whole = tensor_view::contiguous(gpu::pointer_to(memory.start), dtype::u64,
                                               {std::ssize(words)}, where);
    sources_ = {whole, *whole.slice(0, 0, relay_tensor_bytes / 8)};
    return strided_copy(whole, tensor_view::contiguous(words.data(), dtype::u64, whole.shape));
  }

  void obey(int order) {
    if (order == echo_order) {
      const auto made = echo_->invite();
      return made ? reply({}, made->ticket.address + ' ' + made->ticket.secret)
                  : reply(made.error());
    }
    if (order == abort_order) {
      const auto put = relay_->put_async({sources_.back()}, {.request_id = "aborted"});
      relay_->cleanup("aborted");
      return reply({});
    }
    auto put = relay_->put_async({sources_.at(order)}, {.keep_alive = on_gpu_.owner});
    const auto admitted = put.wait_for_admission();
    reply(admitted, put.metadata().serialize());
    if (admitted)
      reply(put.wait_for_completion());
  }

  void reply(const status& outcome, const std::string& text = {}) {
    auto& letter = box_.letters.at(box_.answers.value % 2);
    letter = {!outcome};
    (outcome ? text : outcome.error().message).copy(letter.text.data(), letter.text.size() - 1);
    box_.answers.raise();
  }

  relay_sender::mailbox& box_;
  std::unique_ptr<relay> relay_;
  mapping memory_;
  gpu::memory on_gpu_;
  std::vector<pooled_tensors> pooled_;
  std::vector<tensor_view> sources_;
  std::shared_ptr<transport> echo_;
};

} // namespace

result<std::unique_ptr<relay_sender>> relay_sender::start(const relay_options& options) {
  auto made = std::make_unique<relay_sender>();
  TOWPATH_TRY(shared, mapping::anonymous(sizeof(mailbox)));
  if (::mmap(shared.data(), shared.size(), PROT_READ | PROT_WRITE,
             MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED)
    return fail_errno(errc::out_of_memory, "cannot share a page with the sender");
  made->shared_ = std::move(shared);
  made->box_ = new (made->shared_.data()) mailbox{};
  made->pid_ = ::fork();
  if (made->pid_ < 0)
    return fail_errno(errc::io, "cannot start the sender");
  if (made->pid_ == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    sending_stage{*made->box_}.serve(options);
  }
  TOWPATH_CHECK(made->answer());
  return made;
}

relay_sender::~relay_sender() {
  if (pid_ <= 0)
    return;
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

result<relay_metadata> relay_sender::put(source_kind kind, std::size_t index) {
  TOWPATH_TRY(text, ask(static_cast<int>(index) * 4 + static_cast<int>(kind)));
  return relay_metadata::parse(text);
}

result<relay_metadata> relay_sender::put_from_gpu(bool whole) {
  TOWPATH_TRY(text, ask(whole ? 0 : 1));
  return relay_metadata::parse(text);
}

status relay_sender::completion() {
  TOWPATH_CHECK(answer());
  return {};
}

status relay_sender::put_and_abort() {
  TOWPATH_CHECK(ask(abort_order));
  return {};
}

result<channel_ticket> relay_sender::echo_ticket() {
  TOWPATH_TRY(text, ask(echo_order));
  return channel_ticket{"shm", text.substr(0, text.find(' ')), text.substr(text.find(' ') + 1)};
}

result<std::string> relay_sender::ask(int order) {
  box_->order = order;
  box_->orders.raise();
  return answer();
}

result<std::string> relay_sender::answer() {
  while (!box_->answers.await_above(answers_)) {
    if (::waitpid(pid_, nullptr, WNOHANG) != 0) {
      pid_ = -1;
      return fail(errc::peer_lost, "the benchmark's sender has died");
    }
  }
  const auto& letter = box_->letters.at(answers_++ % 2);
  if (letter.failed)
    return fail(errc::internal, "the benchmark's sender failed: {}", letter.text.data());
  return std::string{letter.text.data()};
}

} // namespace towpath::cli
