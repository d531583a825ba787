#include <towpath/transports/cuda/loan_table.hpp>

#include <towpath/core/fail.hpp>

#include <algorithm>

namespace towpath::cuda {
namespace {

constexpr std::size_t max_idle_loans = 256;

// A receiver that runs closes its mappings far sooner, and one that is frozen must not hang us.
constexpr auto longest_shutdown = std::chrono::seconds{1};

} // namespace

loan_table::loan_table(std::shared_ptr<transport> channels, duration idle_time,
                       std::uint64_t idle_bytes)
    : channels_(std::move(channels)), idle_time_(idle_time), idle_bytes_(idle_bytes) {
  timer_.start("towpath-loans", [this] { recall_idle_loans(); });
}

status loan_table::lend(channel_id channel, const gpu::shared_allocation& allocation,
                        exposure& exposed) {
  std::unique_lock lock{mutex_};
  const auto peer = borrowers_.find(channel);
  if (peer == borrowers_.end())
    return fail(errc::not_implemented,
                "the receiver is of the first release, which does not say when it has closed a "
                "GPU's memory");
  auto& [last, loans] = peer->second;
  // CUDA gives a new allocation a new handle, even at the address of an old one.
  auto lent = std::ranges::find_if(loans, [&](const auto& each) {
    return !each.second.sealed && each.second.handle == allocation.key;
  });
  if (lent == loans.end())
    lent = loans.emplace(++last, loan{allocation.key, allocation.size}).first;
  ++lent->second.readers;
  exposed.remote.region = lent->first;
  lock.unlock();
  exposed.hold = {nullptr, reader{weak_from_this(), channel, exposed.remote.region}};
  return {};
}

void loan_table::keep_while_open(const exposure& exposed, const tensor_owner& owner) {
  if (const auto* reading = std::get_deleter<reader>(exposed.hold))
    if (const auto table = reading->table.lock())
      table->keep(*reading, owner);
}

void loan_table::keep(const reader& reading, const tensor_owner& owner) {
  // A pointer that is null can still own something.
  const bool is_owned = owner.keep_alive.use_count() != 0;
  auto replaced = owner.keep_alive;
  const std::lock_guard lock{mutex_};
  auto* lent = find(reading);
  if (lent == nullptr)
    return;
  if (is_owned) {
    std::swap(lent->keep_alive, replaced);
    lent->kept_bytes = std::max(lent->allocation_bytes, owner.bytes);
  }
  std::uint64_t overdue_bytes = 0;
  for (const auto& [number, each] : borrowers_.at(reading.channel).loans)
    overdue_bytes += each.recalled ? each.kept_bytes : 0;
  // A put that waits holds its credit, so a peer that is slow to close holds its sender back.
  if (!is_owned || overdue_bytes > idle_bytes_)
    lent->waiters.push_back(owner.wait());
}

void loan_table::reader::operator()(void*) const {
  if (const auto alive = table.lock())
    alive->end_reading(*this);
}

void loan_table::end_reading(const reader& reading) {
  const std::lock_guard lock{mutex_};
  auto* lent = find(reading);
  if (lent == nullptr)
    return;
  lent->sealed = lent->sealed || !lent->waiters.empty();
  if (--lent->readers != 0)
    return;
  if (lent->sealed)
    return recall(reading.channel, reading.number, *lent);
  lent->idle_since = steady_clock::now();
  std::size_t count = 0;
  std::uint64_t bytes = 0;
  for (const auto& [channel, peer] : borrowers_)
    for (const auto& [number, each] : peer.loans)
      if (&each != lent && each.readers == 0 && !each.recalled) {
        ++count;
        bytes += each.kept_bytes;
      }
  const bool is_over = count >= max_idle_loans || bytes > idle_bytes_;
  timer_.wake_by(is_over ? lent->idle_since : lent->idle_since + idle_time_);
}

void loan_table::recall_idle_loans() {
  const std::lock_guard lock{mutex_};
  std::multimap<time_point, std::pair<channel_id, loan_number>, std::greater<>> newest_first;
  for (const auto& [channel, peer] : borrowers_)
    for (const auto& [number, each] : peer.loans)
      if (each.readers == 0 && !each.recalled)
        newest_first.emplace(each.idle_since, std::pair{channel, number});
  std::size_t count = 0;
  std::uint64_t bytes = 0;
  for (const auto& [since, name] : newest_first) {
    auto& each = borrowers_.at(name.first).loans.at(name.second);
    bytes += count++ == 0 ? 0 : each.kept_bytes;
    if (count > max_idle_loans || bytes > idle_bytes_ || since + idle_time_ <= steady_clock::now())
      recall(name.first, name.second, each);
    else
      timer_.wake_by(since + idle_time_);
  }
}

void loan_table::recall(channel_id channel, loan_number number, loan& lent) {
  lent.sealed = lent.recalled = true;
  tell(*channels_, channel, {verb::recall, number});
}

void loan_table::on_hello(channel_id channel) {
  const std::lock_guard lock{mutex_};
  borrowers_.try_emplace(channel);
}

void loan_table::on_returned(channel_id channel, loan_number number) {
  decltype(borrower::loans)::node_type ended;
  const std::lock_guard lock{mutex_};
  if (const auto* lent = find({{}, channel, number}); lent != nullptr && lent->recalled)
    ended = borrowers_.at(channel).loans.extract(number);
}

void loan_table::on_closed(channel_id channel) {
  decltype(borrowers_)::node_type gone;
  const std::lock_guard lock{mutex_};
  gone = borrowers_.extract(channel);
  closed_.notify_all();
}

void loan_table::shut() {
  timer_.stop();
  decltype(borrowers_) left;
  std::unique_lock lock{mutex_};
  const auto has_loans = [](const auto& each) { return !each.second.loans.empty(); };
  for (const auto& each : borrowers_)
    if (has_loans(each))
      channels_->close(each.first, fail(errc::cancelled, "the sender is closing"));
  closed_.wait_for(lock, longest_shutdown,
                   [&] { return std::ranges::none_of(borrowers_, has_loans); });
  left.swap(borrowers_);
}

loan_table::loan* loan_table::find(const reader& reading) {
  const auto peer = borrowers_.find(reading.channel);
  if (peer == borrowers_.end())
    return nullptr;
  const auto found = peer->second.loans.find(reading.number);
  return found == peer->second.loans.end() ? nullptr : &found->second;
}

} // namespace towpath::cuda
