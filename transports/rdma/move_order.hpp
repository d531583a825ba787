#pragma once

#include <towpath/messages/transfer_report.hpp>
#include <towpath/transports/rdma/region.hpp>

namespace towpath::rdma {

/// An address in a peer, and how its cards reach the memory there.
struct remote_place {
  std::uint64_t address = 0;
  key_list keys;
};

/// Reads or writes that end together. It and all that it points to stay put until it has ended.
struct move_order {
  /// One work request.
  struct piece {
    std::byte* local;
    std::uint64_t remote;
    std::uint32_t size;
  };

  /// Adds `size` bytes at `offset` from the remote place.
  void add(std::byte* at, std::uint64_t offset, std::uint64_t size);

  bool has_ended() const { return open_chunks == 0; }

  transfer_direction direction = transfer_direction::read;
  const region* local = nullptr;
  const remote_place* remote = nullptr;
  /// For a write: eight bytes that are read after it. A card acknowledges a write before the bytes
  /// are in memory, and only a read through the same card waits until they are.
  const remote_place* fence = nullptr;
  std::vector<piece> pieces;

  // The connection keeps these, under its lock.
  std::size_t open_chunks = 0;
  std::optional<error> failure;
};

/// Some pieces of an order, which go to one card at once and make one completion.
struct chunk {
  static constexpr std::size_t max_pieces = 64;
  static constexpr std::uint64_t max_bytes = std::uint64_t{1} << 20U;

  /// The first chunk of `pieces`, which is not empty.
  static chunk first_of(move_order& order, std::span<const move_order::piece> pieces);

  std::size_t requests() const { return pieces.size() + (order->fence != nullptr ? 1 : 0); }

  move_order* order;
  std::span<const move_order::piece> pieces;
  std::uint64_t bytes;
};

inline void move_order::add(std::byte* at, std::uint64_t offset, std::uint64_t size) {
  constexpr auto max_piece_bytes = chunk::max_bytes / 2;
  for (std::uint64_t done = 0; done < size; done += max_piece_bytes)
    pieces.push_back({at + done, remote->address + offset + done,
                      static_cast<std::uint32_t>(std::min(max_piece_bytes, size - done))});
}

inline chunk chunk::first_of(move_order& order, std::span<const move_order::piece> pieces) {
  std::size_t count = 0;
  std::uint64_t bytes = 0;
  while (count < std::min(pieces.size(), max_pieces) && bytes + pieces[count].size <= max_bytes)
    bytes += pieces[count++].size;
  return {&order, pieces.first(count), bytes};
}

} // namespace towpath::rdma
