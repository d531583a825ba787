#pragma once

#include <towpath/core/units.hpp>
#include <towpath/messages/pull.hpp>
#include <towpath/messages/transfer.hpp>
#include <towpath/transports/arena_ranges.hpp>
#include <towpath/transports/shared_file.hpp>

#include <memory>

namespace towpath {

class arena_pins;

/// Memory that a process exports to its peers, with the counters that guard it. Its segments never
/// move and are page-aligned, so that a network card or GPU can register them.
class arena {
public:
  static constexpr std::uint64_t segment_bytes = gib;

  /// Takes all the memory now, so that running out is an error here and never a fault later.
  static result<std::shared_ptr<arena>> create(std::uint64_t size, std::uint64_t guards,
                                               incarnation id);

  /// A peer's view of an arena, from the descriptors that its owner sent.
  static result<std::shared_ptr<arena>> attach(incarnation id, unique_fd bytes, unique_fd guards);

  arena(incarnation id, shared_file bytes, shared_file guards);
  arena(const arena&) = delete;
  arena& operator=(const arena&) = delete;
  ~arena();

  incarnation id() const { return id_; }
  arena_shape shape() const { return {id_, bytes_.size(), guards_.size() / sizeof(std::uint64_t)}; }
  const shared_file& bytes() const { return bytes_; }
  const shared_file& guards() const { return guards_; }

  /// `size` bytes at `offset`, which lie in one segment.
  static extent extent_at(std::uint64_t offset, std::uint64_t size);

  static std::uint64_t offset_of(const extent& piece) {
    return piece.region * segment_bytes + piece.offset;
  }

  std::uint64_t generation(std::uint32_t guard) const;

  /// For the owner, before it reuses the bytes that `guard` covers.
  void advance(std::uint32_t guard);

  /// Checks every location in `request` and copies. `stopped` is asked between pieces.
  result<transfer_report> transfer(const transfer_request& request,
                                   const std::function<bool()>& stopped) const;

  /// Whether GPUs reach the segment with this offset now. If not, this has the arena pinned in the
  /// background, that segment first. It never waits.
  bool pin(gpu::port& way, std::uint64_t offset) const;

  /// The offset of a tensor that has elements and lies wholly in the arena.
  std::optional<std::uint64_t> offset_of(const tensor_view& tensor) const;

  /// The tensor whose `address` is such an offset, once it is checked.
  result<tensor_view> view_of(const remote_tensor& tensor) const;

private:
  std::size_t count_current(const location_list& remote) const;
  result<transfer_report> transfer_with_gpu(const transfer_request& request,
                                            const packed_records& records,
                                            const std::function<bool()>& stopped) const;

  incarnation id_;
  shared_file bytes_;
  shared_file guards_;
  std::shared_ptr<arena_pins> pins_;
};

} // namespace towpath
