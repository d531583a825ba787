#include <towpath/relay/slot_table.hpp>

#include <atomic>
#include <bit>

namespace towpath::detail::relay {
namespace {

constexpr std::size_t word_bytes = sizeof(std::uint64_t);
constexpr std::size_t slot_words = slot_bytes / word_bytes;

// A slot's words.
constexpr std::size_t state_word = 0;
constexpr std::size_t secret_word = 1;
constexpr std::size_t digest_word = 2;
constexpr std::size_t header_word = 3;
constexpr std::size_t first_place_word = 4;
constexpr std::size_t tail_from_word = first_place_word + 2 * (max_slot_tensors + 1);
constexpr std::size_t tail_end_word = tail_from_word + 1;
static_assert((tail_end_word + 1) * word_bytes == slot_head_bytes);

struct header {
  std::uint32_t rank;
  std::uint16_t count;
  std::uint8_t has_rank;
  std::uint8_t has_witness;
};

// The fields of the state word, from its lowest bit.
constexpr std::uint64_t phase_mask = 7;
constexpr std::uint64_t watched_bit = 8;
constexpr unsigned claimant_shift = 4;
constexpr unsigned generation_shift = 20;

std::uint64_t pack(std::uint64_t put, slot_state state) {
  return put << generation_shift | static_cast<std::uint64_t>(state.claimant) << claimant_shift |
         (state.watched ? watched_bit : 0) | static_cast<std::uint64_t>(state.phase);
}

slot_state unpack(std::uint64_t put, std::uint64_t word) {
  if ((word ^ put << generation_shift) >> generation_shift != 0)
    return {};
  return {static_cast<slot_phase>(word & phase_mask), (word & watched_bit) != 0,
          static_cast<receiver_number>(word >> claimant_shift & UINT16_MAX)};
}

// A receiver may read any word while the sender rewrites it for another put. With this ordering,
// one that has seen a new word also sees afterwards that the state has changed.
std::uint64_t load(std::uint64_t& word) {
  return std::atomic_ref{word}.load(std::memory_order_acquire);
}

void store(std::uint64_t& word, std::uint64_t value) {
  std::atomic_ref{word}.store(value, std::memory_order_release);
}

/// Keeps the sender's wish for a frame, which it may add at any time.
slot_state change(std::uint64_t& word, std::uint64_t put, slot_state from, slot_state to) {
  for (auto seen = load(word);;) {
    const auto found = unpack(put, seen);
    if (found.phase != from.phase || found.claimant != from.claimant)
      return {};
    to.watched = found.watched;
    if (std::atomic_ref{word}.compare_exchange_weak(seen, pack(put, to)))
      return to;
  }
}

} // namespace

slot_table::slot_table(std::span<std::byte> memory)
    : words_(reinterpret_cast<std::uint64_t*>(memory.data())), count_(memory.size() / slot_bytes) {}

std::uint64_t* slot_table::slot_of(std::uint64_t put) const {
  return words_ + put % count_ * slot_words;
}

slot_state slot_table::state(std::uint64_t put) const {
  return count_ == 0 ? slot_state{} : unpack(put, load(slot_of(put)[state_word]));
}

bool slot_table::is_vacant(std::uint64_t put) const {
  return count_ != 0 && load(slot_of(put)[state_word]) == 0;
}

std::byte* slot_table::buffer(std::uint64_t put) const {
  return reinterpret_cast<std::byte*>(slot_of(put)) + slot_head_bytes;
}

void slot_table::offer(std::uint64_t put, const slot_terms& terms, const slot_places& content,
                       bool watched) const {
  auto* slot = slot_of(put);
  store(slot[secret_word], terms.secret);
  store(slot[digest_word], terms.digest);
  store(slot[header_word], std::bit_cast<std::uint64_t>(header{
                               terms.rank.value_or(0), static_cast<std::uint16_t>(content.count),
                               terms.rank.has_value(), content.has_witness}));
  for (std::size_t at = 0; at < content.count + (content.has_witness ? 1 : 0); ++at) {
    store(slot[first_place_word + 2 * at], content.places[at].region);
    store(slot[first_place_word + 2 * at + 1], content.places[at].address);
  }
  if (content.has_witness)
    set_tail(put, {});
  store(slot[state_word], pack(put, {slot_phase::offered, watched}));
}

staged_tail slot_table::tail(std::uint64_t put) const {
  auto* slot = slot_of(put);
  return {load(slot[tail_from_word]), load(slot[tail_end_word])};
}

void slot_table::set_tail(std::uint64_t put, staged_tail tail) const {
  auto* slot = slot_of(put);
  store(slot[tail_end_word], tail.end);
  store(slot[tail_from_word], tail.from);
}

slot_state slot_table::watch(std::uint64_t put) const {
  return unpack(put, std::atomic_ref{slot_of(put)[state_word]}.fetch_or(watched_bit));
}

slot_state slot_table::withdraw(std::uint64_t put) const {
  return unpack(put, std::atomic_ref{slot_of(put)[state_word]}.exchange(0));
}

bool slot_table::withdraw_if_still(std::uint64_t put, slot_state seen) const {
  auto expected = pack(put, seen);
  return std::atomic_ref{slot_of(put)[state_word]}.compare_exchange_strong(expected, 0);
}

bool slot_table::claim(std::uint64_t put, const slot_terms& terms, receiver_number claimant,
                       slot_places& content) const {
  if (content.count > max_slot_tensors || state(put).phase != slot_phase::offered)
    return false;
  auto* slot = slot_of(put);
  const auto facts = std::bit_cast<header>(load(slot[header_word]));
  content.has_witness = facts.has_witness != 0;
  if (load(slot[secret_word]) != terms.secret || load(slot[digest_word]) != terms.digest ||
      facts.count != content.count || (facts.has_rank != 0 && facts.rank != terms.rank) ||
      (content.has_witness && !terms.reads_process))
    return false;
  for (std::size_t at = 0; at < content.count + (content.has_witness ? 1 : 0); ++at)
    content.places[at] = {load(slot[first_place_word + 2 * at]),
                          load(slot[first_place_word + 2 * at + 1])};
  // A put is offered only once, so if this succeeds, all that was read above is of that offer.
  return change(slot[state_word], put, {slot_phase::offered},
                {slot_phase::claimed, false, claimant})
             .phase == slot_phase::claimed;
}

slot_state slot_table::end_claim(std::uint64_t put, receiver_number claimant,
                                 slot_phase phase) const {
  return change(slot_of(put)[state_word], put, {slot_phase::claimed, false, claimant},
                {phase, false, phase == slot_phase::offered ? receiver_number{} : claimant});
}

} // namespace towpath::detail::relay
