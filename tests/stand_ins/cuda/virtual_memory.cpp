// Memory that is mapped piece by piece, as PyTorch's expandable segments and vLLM's sleep mode have
// it. Towpath makes none, but is handed tensors in it. CUDA IPC cannot share it.

#include "memory.hpp"

#include <bit>

namespace towpath::stand_in {
namespace {

constexpr std::size_t granularity = std::size_t{2} << 20U;

struct physical_memory {
  std::shared_ptr<storage> backing;
  CUcontext owner;
};

auto& pieces = *new handle_table<physical_memory>;

/// Fails unless they cover exactly this range.
std::vector<region*> mappings_of(address start, std::size_t size) {
  std::vector<region*> found;
  auto next = start;
  for (; next < start + size; next = found.back()->end())
    found.push_back(&region_from(next, region::kind::mapping, "the range is not wholly mapped"));
  require(next == start + size, CUDA_ERROR_INVALID_VALUE, "the range ends within a mapping");
  return found;
}

} // namespace
} // namespace towpath::stand_in

using namespace towpath;
using namespace towpath::stand_in;

CUresult cuMemGetAllocationGranularity(std::size_t* size, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return call(__func__, needs::driver, [&] { *size = granularity; });
}

CUresult cuMemAddressReserve(CUdeviceptr* start, std::size_t size, std::size_t alignment,
                             CUdeviceptr, unsigned long long flags) {
  return call(__func__, needs::driver, [&] {
    require(size != 0 && size % page_bytes == 0 && std::popcount(alignment) <= 1 && flags == 0,
            CUDA_ERROR_INVALID_VALUE, "the size, the alignment or the flags are wrong");
    *start = reserve_addresses(size, std::max(alignment, granularity));
  });
}

CUresult cuMemAddressFree(CUdeviceptr start, std::size_t size) {
  return call(__func__, needs::driver, [&] {
    require(reservation_at(start) == std::pair<address, std::size_t>{start, size} &&
                !overlaps_a_region(start, size),
            CUDA_ERROR_INVALID_VALUE, "the range is not a reservation, or is still mapped");
    release_addresses(start);
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return call(__func__, needs::driver, [&] {
    require(size != 0 && size % granularity == 0 && flags == 0 &&
                properties->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
                properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE,
            CUDA_ERROR_INVALID_VALUE, "the size, the properties or the flags are wrong");
    auto* owner = context_of(properties->location.id);
    *handle = gpu::address_of(pieces.add({std::make_shared<storage>(size, owner->gpu), owner}));
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return call(__func__, needs::driver, [&] { pieces.remove(gpu::pointer_to(handle)); });
}

CUresult cuMemMap(CUdeviceptr start, std::size_t size, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return call(__func__, needs::driver, [&] {
    const auto piece = pieces.at(gpu::pointer_to(handle));
    const auto [reserved, reserved_size] = reservation_at(start);
    require((start | size) % granularity == 0 && offset == 0 && flags == 0 &&
                size <= piece->backing->name().size,
            CUDA_ERROR_INVALID_VALUE, "the range, the offset or the flags are wrong");
    require(start + size <= reserved + reserved_size && !overlaps_a_region(start, size),
            CUDA_ERROR_INVALID_VALUE, "the range is not reserved, or is mapped already");
    add_region({region::kind::mapping, start, size, piece->owner, piece->backing});
  });
}

CUresult cuMemSetAccess(CUdeviceptr start, std::size_t size, const CUmemAccessDesc* access,
                        std::size_t count) {
  return call(__func__, needs::driver, [&] {
    for (auto* mapping : mappings_of(start, size))
      for (const auto& each : std::span{access, count}) {
        const auto bit = bit_of(context_of(each.location.id));
        mapping->reached_by &= ~bit;
        mapping->reached_by |= each.flags == CU_MEM_ACCESS_FLAGS_PROT_NONE ? 0 : bit;
      }
  });
}

CUresult cuMemUnmap(CUdeviceptr start, std::size_t size) {
  return call(__func__, needs::driver, [&] {
    for (const auto* mapping : mappings_of(start, size))
      remove_region(mapping->start);
  });
}
