#pragma once

#include <towpath/core/checksum.hpp>

#include <array>
#include <optional>

// How a receiver that shares memory with its sender gets a put without asking for it.
//
// The sender writes where the put's tensors are into a slot in shared memory, and marks the slot as
// offered. A receiver claims the slot, copies the tensors, and marks it as received. Each of
// these steps is a compare-and-swap of one word, which holds the put's number as its generation.
//
//     free -> offered <-> claimed -> received or abandoned
//
// The sender frees a slot in any phase, and does so before the put ends or its bytes move. So if
// the receiver's last swap succeeds, the bytes were in place during all of its copy. If any swap
// fails, the receiver asks in frames instead, and so learns the reason.
namespace towpath::detail::relay {

/// docs/formats.md describes the layout.
inline constexpr std::uint64_t slot_layout_version = 1;
inline constexpr std::size_t slot_head_bytes = 512;
/// After its head, a slot has room for a copy of a small put.
inline constexpr std::size_t slot_buffer_bytes = 16 << 10;
inline constexpr std::size_t slot_bytes = slot_head_bytes + slot_buffer_bytes;
inline constexpr std::size_t max_slot_tensors = 28;

/// The sender's number for a receiver's link, by which a claim says whose it is.
enum class receiver_number : std::uint16_t {};

enum class slot_phase : std::uint8_t { free, offered, claimed, received, abandoned };

struct slot_state {
  slot_phase phase = slot_phase::free;
  /// Whether the sender wants a frame when the receiver has finished.
  bool watched = false;
  receiver_number claimant{};

  bool is_finished() const { return phase > slot_phase::claimed; }
};

/// Who may claim a put.
struct slot_terms {
  std::uint64_t secret = 0;
  /// The `digest_of` the tensors, since a slot does not repeat what the metadata says.
  std::uint64_t digest = 0;
  /// For an offer, none means any rank.
  std::optional<std::uint32_t> rank;
  /// For a claim, whether the receiver can read memory outside the arena.
  bool reads_process = false;
};

template <class Tensors>
std::uint64_t digest_of(const Tensors& tensors) {
  std::uint64_t digest = 0;
  for (const auto& each : tensors)
    digest = checksum_of(std::as_bytes(std::span{each.shape}),
                         digest + 1 + static_cast<std::uint64_t>(each.type));
  return digest;
}

/// Where a put's tensors are. Each is contiguous, and has the two numbers of a `remote_tensor`.
struct slot_places {
  struct place {
    std::uint64_t region;
    std::uint64_t address;
  };

  std::size_t count = 0;
  /// Whether a tensor lies outside the arena. One more place then follows the tensors', where the
  /// sender's own memory has the put's secret. A slot outlasts a sender that dies or runs another
  /// program, and the process with its id then has other bytes at the tensors' addresses. So a
  /// receiver reads this witness too, after the tensors.
  bool has_witness = false;
  std::array<place, max_slot_tensors + 1> places;
};

/// A receiver reads this much through the kernel before it looks again for a `staged_tail`.
inline constexpr std::uint64_t kernel_read_bytes = 128 << 10;

/// The end of a put's only tensor, which the sender has copied into its arena as well.
struct staged_tail {
  /// The tensor's first byte that is there. Past the tensor's end if there is no copy.
  std::uint64_t from = UINT64_MAX;
  /// The offset in the arena at which the copy ends.
  std::uint64_t end = 0;
};

/// A view of a sender's slots, in which a put's number decides its place. One thread at a time may
/// be the sender, and any thread or process a receiver. No call waits for another.
class slot_table {
public:
  slot_table() = default;

  /// `memory` is aligned to 8 bytes, and all zeros at first.
  explicit slot_table(std::span<std::byte> memory);

  std::size_t size() const { return count_; }

  /// Free if the slot is not this put's.
  slot_state state(std::uint64_t put) const;

  /// For a put with a witness. Like the bytes, it holds only if the claim then ends well.
  staged_tail tail(std::uint64_t put) const;

  // These are the sender's.

  void set_tail(std::uint64_t put, staged_tail tail) const;

  bool is_vacant(std::uint64_t put) const;
  std::byte* buffer(std::uint64_t put) const;

  /// The slot must be vacant.
  void offer(std::uint64_t put, const slot_terms& terms, const slot_places& content,
             bool watched) const;

  /// These two return the state that they found.
  slot_state watch(std::uint64_t put) const;
  slot_state withdraw(std::uint64_t put) const;

  /// Fails if a receiver has changed the slot since it was `seen`.
  bool withdraw_if_still(std::uint64_t put, slot_state seen) const;

  // These are a receiver's.

  /// Fills `content`, which has its `count`, if the put is offered and the claim meets its terms.
  bool claim(std::uint64_t put, const slot_terms& terms, receiver_number claimant,
             slot_places& content) const;

  /// Ends a claim as received or abandoned, or hands it back as offered. Returns the new state,
  /// which is free if the sender has withdrawn the put meanwhile.
  slot_state end_claim(std::uint64_t put, receiver_number claimant, slot_phase phase) const;

private:
  std::uint64_t* slot_of(std::uint64_t put) const;

  std::uint64_t* words_ = nullptr;
  std::size_t count_ = 0;
};

} // namespace towpath::detail::relay
