#include <towpath/transports/cuda/mapping_cache.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/transports/shm/shm_transport.hpp>

#include <utility>

namespace towpath::cuda {
namespace {

// Far more than the allocations that a GPU has room for.
constexpr std::uint64_t max_open_loans = std::uint64_t{1} << 20U;

} // namespace

struct mapping_cache::loan {
  /// The members end from the last to the first, so this tells the sender after the closing.
  std::shared_ptr<void> receipt;
  /// Opening takes a while, and holds up only the pulls of this allocation.
  std::mutex opening;
  std::map<std::pair<gpu::device*, std::vector<std::byte>>, gpu::memory> mappings;
};

mapping_cache::mapping_cache(std::shared_ptr<transport> channels) : channels_(std::move(channels)) {
  closer_.start("towpath-ipc", [this] {
    decltype(closing_) ended;
    const std::lock_guard lock{mutex_};
    ended.swap(closing_);
  });
}

void mapping_cache::on_opened(channel_id channel) {
  const std::lock_guard lock{mutex_};
  lenders_[channel].link = shm::keep_open(*channels_, channel);
  tell(*channels_, channel, {verb::hello});
}

result<gpu::memory> mapping_cache::open(channel_id channel, loan_number number, gpu::device& into,
                                        const std::vector<std::byte>& handle) {
  std::unique_lock lock{mutex_};
  const auto from = lenders_.find(channel);
  if (from == lenders_.end())
    return closed_channel();
  if (number <= from->second.highest_recalled && !from->second.passed_over.contains(number))
    return fail(errc::stale_handle, "the sender has taken its memory back");
  const auto lent = loan_of(channel, from->second, number);
  lock.unlock();
  const std::lock_guard opening{lent->opening};
  auto found = lent->mappings.find({&into, handle});
  if (found == lent->mappings.end()) {
    TOWPATH_TRY(mapped, into.open_shared(handle));
    found = lent->mappings.emplace(std::pair{&into, handle}, mapped).first;
  }
  return gpu::memory{found->second.start, found->second.size, lent};
}

status mapping_cache::on_recall(channel_id channel, loan_number number) {
  const std::lock_guard lock{mutex_};
  const auto found = lenders_.find(channel);
  if (found == lenders_.end())
    return fail(errc::protocol, "a receiver has recalled a loan");
  auto& from = found->second;
  if (number > from.highest_recalled + max_open_loans - from.passed_over.size())
    return fail(errc::protocol, "the sender has too many loans");
  while (from.highest_recalled < number)
    from.passed_over.insert(++from.highest_recalled);
  from.passed_over.erase(number);
  // One that was never opened is returned in the same way.
  auto ended = loan_of(channel, from, number);
  from.loans.erase(number);
  close_later(std::move(ended));
  return {};
}

void mapping_cache::on_closed(channel_id channel) {
  const std::lock_guard lock{mutex_};
  if (const auto gone = lenders_.extract(channel))
    for (auto& [number, each] : gone.mapped().loans)
      close_later(std::move(each));
}

void mapping_cache::shut() {
  closer_.stop();
  decltype(lenders_) left;
  decltype(closing_) ended;
  const std::lock_guard lock{mutex_};
  left.swap(lenders_);
  ended.swap(closing_);
}

std::shared_ptr<mapping_cache::loan> mapping_cache::loan_of(channel_id channel, lender& from,
                                                            loan_number number) {
  auto& entry = from.loans[number];
  if (!entry) {
    entry = std::make_shared<loan>();
    entry->receipt = {nullptr, [channels = channels_, link = from.link, channel, number](void*) {
                        tell(*channels, channel, {verb::returned, number});
                      }};
  }
  return entry;
}

void mapping_cache::close_later(std::shared_ptr<loan> ended) {
  closing_.push_back(std::move(ended));
  closer_.wake_by(steady_clock::now());
}

} // namespace towpath::cuda
