// The table of all addresses that the driver knows of.

#include "memory.hpp"

#include <sys/mman.h>

namespace towpath::stand_in {
namespace {

constexpr std::size_t address_space = std::size_t{128} << 30U;

struct tables {
  std::map<address, region> regions;
  std::uint64_t last_id = 0;
  address first_address = 0;
  /// By start, the sizes.
  std::map<address, std::size_t> reserved;
};

tables& known = *new tables;

} // namespace

const std::map<address, region>& all_regions() {
  return known.regions;
}

region& add_region(region made) {
  made.id = ++known.last_id;
  return known.regions.emplace(made.start, made).first->second;
}

void remove_region(address start) {
  known.regions.erase(start);
}

region* region_at(address where) {
  const auto after = known.regions.upper_bound(where);
  return after != known.regions.begin() && where < std::prev(after)->second.end()
             ? &std::prev(after)->second
             : nullptr;
}

region& region_from(address start, region::kind origin, const char* misuse) {
  auto* found = region_at(start);
  if (found == nullptr || found->start != start || found->origin != origin)
    throw refusal{CUDA_ERROR_INVALID_VALUE, misuse};
  return *found;
}

bool overlaps_a_region(address start, std::size_t size) {
  const auto after = known.regions.lower_bound(start + size);
  return after != known.regions.begin() && std::prev(after)->second.end() > start;
}

std::uint64_t newest_region() {
  return known.last_id;
}

address reserve_addresses(std::size_t size, std::size_t alignment) {
  if (known.first_address == 0) {
    auto* start = ::mmap(nullptr, address_space, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    decline_if(start == MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    known.first_address = gpu::address_of(start);
  }
  // A page stays free between neighbours, so that an overrun reaches neither.
  const auto after = [alignment](address end) {
    return (end + page_bytes + alignment - 1) / alignment * alignment;
  };
  auto start = after(known.first_address);
  for (const auto& [taken, taken_size] : known.reserved) {
    if (after(start + size) <= taken)
      break;
    start = after(taken + taken_size);
  }
  decline_if(size > address_space || !is_gpu_address(start + size), CUDA_ERROR_OUT_OF_MEMORY);
  known.reserved.emplace(start, size);
  return start;
}

void release_addresses(address start) {
  known.reserved.erase(start);
}

bool is_gpu_address(address where) {
  return known.first_address != 0 && where - known.first_address < address_space;
}

std::pair<address, std::size_t> reservation_at(address where) {
  const auto after = known.reserved.upper_bound(where);
  if (after == known.reserved.begin() ||
      where - std::prev(after)->first >= std::prev(after)->second)
    return {};
  return *std::prev(after);
}

bool is_mapped(address start, std::size_t size) {
  const auto offset = start % page_bytes;
  return ::msync(gpu::pointer_to(start - offset), offset + size, MS_ASYNC) == 0;
}

const region& memory_view::live_region(address where) const {
  const auto* found = region_at(where);
  if (found == nullptr || found->id > newest_)
    throw refusal{CUDA_ERROR_ILLEGAL_ADDRESS,
                  "it touches memory that is not pinned, or was freed, unmapped or closed"};
  if (found->backing)
    require(!found->backing->was_freed(), CUDA_ERROR_ILLEGAL_ADDRESS,
            "it touches memory that the exporting process has freed");
  else
    require(is_mapped(found->start, found->size), CUDA_ERROR_ILLEGAL_ADDRESS,
            "it touches host memory that was unmapped while it was registered");
  return *found;
}

std::byte* memory_view::reach_anew(address where, std::size_t size) {
  const auto& found = live_region(where);
  require(where + size <= found.end(), CUDA_ERROR_ILLEGAL_ADDRESS, "it overruns its memory");
  require((found.reached_by & bit_of(context_)) != 0, CUDA_ERROR_ILLEGAL_ADDRESS,
          "it touches memory that its GPU has no access to");
  recent_.at(misses_++ % recent_.size()) = &found;
  return found.bytes_at(where);
}

std::span<std::byte> memory_view::rest_from(address where) const {
  const auto& found = live_region(where);
  require(found.reached_by != 0, CUDA_ERROR_ILLEGAL_ADDRESS,
          "it touches memory that no GPU has access to");
  return {found.bytes_at(where), found.end() - where};
}

} // namespace towpath::stand_in
