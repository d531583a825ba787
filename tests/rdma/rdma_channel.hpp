#pragma once

#include <rdma/card_spy.hpp>
#include <rdma/cards.hpp>
#include <support/transport_side.hpp>

#include <towpath/transports/arena.hpp>
#include <towpath/transports/rdma/rdma_transport.hpp>

namespace towpath::test {

/// Numbers that differ from place to place, and are quick to make in an emulated guest.
inline void fill_counting(std::span<std::byte> bytes, std::uint64_t seed) {
  for (std::size_t at = 0; at + sizeof seed <= bytes.size(); at += sizeof seed) {
    seed += 0x9e3779b97f4a7c15;
    std::memcpy(&bytes[at], &seed, sizeof seed);
  }
}

/// An engine's pages, and a request to move them all. Each layer is a group of `tiles` tiles.
struct paged_records {
  struct shape {
    std::uint32_t records = 1;
    std::uint32_t layers = 1;
    std::uint32_t tiles = 1;
    std::uint32_t tile_bytes = 1024;

    std::uint64_t layer_bytes() const { return std::uint64_t{tiles} * tile_bytes; }
    std::uint64_t record_bytes() const { return layers * layer_bytes(); }
  };

  explicit paged_records(const shape& wanted)
      : sizes(wanted), bytes(wanted.records * wanted.record_bytes()) {}

  /// The records lie in the arena in reverse, so that no two make one range. `data` is where the
  /// pages are, if that is not `bytes`.
  std::unique_ptr<transfer_request> request(const arena& memory, transfer_direction direction,
                                            bool by_layer = false, void* data = nullptr) {
    auto layout = std::make_shared<packed_layout>(
        packed_layout{{}, sizes.record_bytes(), sizes.layers * sizes.tiles});
    auto made = std::make_unique<transfer_request>();
    auto* pages = data != nullptr ? static_cast<std::byte*>(data) : bytes.data();
    for (std::uint32_t layer = 0; layer < sizes.layers; ++layer) {
      layout->groups.push_back({.data = pages + sizes.layer_bytes() * layer * sizes.records,
                                .page_stride = static_cast<std::int64_t>(sizes.layer_bytes()),
                                .tiles = sizes.tiles,
                                .tile_stride = sizes.tile_bytes,
                                .rows = 1,
                                .columns = sizes.tile_bytes,
                                .column_stride = 1,
                                .element_bytes = 1,
                                .packed_offset = layer * sizes.layer_bytes(),
                                .first_checksum = layer * sizes.tiles});
      if (by_layer)
        made->stage_ends.push_back(layer + 1);
    }
    made->direction = direction;
    made->layout = layout;
    made->kernels = must(select_copy_kernels());
    made->remote.owner = memory.id();
    for (std::uint32_t record = 0; record < sizes.records; ++record) {
      made->pages.push_back(record);
      made->remote.locations.push_back({memory.generation(record), record, 1});
      made->remote.extents.push_back(arena::extent_at(
          (sizes.records - 1 - record) * sizes.record_bytes(), sizes.record_bytes()));
    }
    return made;
  }

  tensor_view view() {
    return tensor_view::contiguous(bytes.data(), dtype::u8, {std::ssize(bytes)});
  }

  shape sizes;
  byte_buffer bytes;
};

/// An open channel between two transports, of which the dialer's cards are watched.
struct rdma_channel {
  static constexpr std::uint64_t guards = 1 << 17;

  rdma_channel(const rdma_settings& of_host, const rdma_settings& of_guest,
               std::uint64_t arena_bytes = mib, const std::shared_ptr<gpu::port>& gpu = {})
      : memory(must(arena::create(arena_bytes, guards, incarnation{5}))),
        host(must(rdma::make_rdma_transport(
            {.listen = true, .exported = memory, .gpu = gpu, .rdma = of_host}))),
        guest(watched(of_guest)) {
    fill_counting(memory_of(*memory, arena_part::bytes), 1);
  }

  static std::shared_ptr<transport> watched(const rdma_settings& settings) {
    const auto cards = must(rdma::open_cards(settings));
    traffic::watch(cards);
    return must(rdma::make_transport_on(cards, {}));
  }

  bool opens() const { return host.has_opened(invited.channel) && guest.has_opened(channel); }

  result<transfer_report> run(transfer_request& request) const {
    return run_transfer(*guest.path, channel, request);
  }

  /// Whether a load gives the bytes and checksums that a copy straight from the arena does.
  bool loads_right(const paged_records::shape& sizes, bool by_layer = false,
                   const std::function<bool()>& stopped = {}) const {
    paged_records got{sizes};
    paged_records expected{sizes};
    const auto report = must(guest.path->transfer(
        channel, *got.request(*memory, transfer_direction::read, by_layer), stopped));
    const auto direct =
        must(memory->transfer(*expected.request(*memory, transfer_direction::read), {}));
    return got.bytes == expected.bytes && report.checksums == direct.checksums &&
           report.current == sizes.records;
  }

  /// The same for a store of bytes that the arena does not have yet.
  bool stores_right(const paged_records::shape& sizes, std::uint64_t seed,
                    const std::function<bool()>& stopped = {}) const {
    paged_records source{sizes};
    paged_records back{sizes};
    fill_counting(source.bytes, seed);
    const auto report = must(guest.path->transfer(
        channel, *source.request(*memory, transfer_direction::write), stopped));
    const auto direct =
        must(memory->transfer(*back.request(*memory, transfer_direction::read), {}));
    return back.bytes == source.bytes && report.checksums == direct.checksums;
  }

  /// Waits until a load goes through all of these cards of the dialer's, and no others.
  bool comes_to_use(const std::vector<std::string>& cards) const {
    return eventually([&] {
      traffic::reset();
      for (std::size_t round = 0; round < cards.size(); ++round)
        BOOST_REQUIRE(loads_right({.records = 256, .tile_bytes = 1024}));
      const auto seen = traffic::so_far().bytes_by_card;
      return std::ranges::equal(seen, cards, {}, [](const auto& each) { return each.first; });
    });
  }

  status pull(const exposure& source, const tensor_view& into) const {
    pull_request request{source.remote, into, {0, into.bytes()}, must(select_copy_kernels())};
    must(request.gpu.add(into));
    const auto report = run_transfer(*guest.path, channel, request);
    return report ? status{} : report.error();
  }

  std::shared_ptr<arena> memory;
  transport_side host;
  transport_side guest;
  invitation invited = must(host.path->invite());
  channel_id channel = must(guest.path->dial(invited.ticket));
};

} // namespace towpath::test
