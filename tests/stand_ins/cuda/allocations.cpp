// Allocating, pinning and asking about memory.

#include "memory.hpp"
#include "streams.hpp"

#include <fstream>

#include <sys/mman.h>

namespace towpath::stand_in {
namespace {

constexpr unsigned every_gpu = ~0U;

/// Whether all of a range is mapped, with the permissions that pinning it takes.
bool can_be_pinned(address start, address end, bool read_only) {
  std::ifstream maps{"/proc/self/maps"};
  address from = 0;
  address to = 0;
  for (std::string rest; start < end && (maps >> std::hex >> from).ignore() >> to >> std::ws &&
                         std::getline(maps, rest);)
    if (from <= start && start < to && rest.starts_with(read_only ? "r" : "rw"))
      start = to;
  return start >= end;
}

/// With `lenient`, an address that the driver does not know has zeros for its attributes.
void describe(void* answer, CUpointer_attribute attribute, address where, bool lenient) {
  const auto* found = region_at(where);
  decline_if(found == nullptr && !lenient, CUDA_ERROR_INVALID_VALUE);
  const auto known = found != nullptr ? *found : region{};
  const auto give = [&]<class T>(T value) { *static_cast<T*>(answer) = found ? value : T{}; };
  const auto [start, size] = known.origin == region::kind::mapping
                                 ? reservation_at(where)
                                 : std::pair{known.start, known.size};
  switch (attribute) {
  case CU_POINTER_ATTRIBUTE_CONTEXT:
    return give(known.origin == region::kind::mapping ? nullptr : known.owner);
  case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
    return give(unsigned{known.backing ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST});
  case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
    return give(where);
  case CU_POINTER_ATTRIBUTE_HOST_POINTER:
    decline_if(known.backing && !lenient, CUDA_ERROR_INVALID_VALUE);
    return give(known.backing ? address{} : where);
  case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    return give(known.id);
  case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
    return give(found != nullptr ? known.owner->ordinal : 0);
  case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
    return give(start);
  case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
    return give(size);
  // cuda.h gives no width for a boolean. Four bytes is the widest that a caller must allow for.
  case CU_POINTER_ATTRIBUTE_IS_MANAGED:
    return give(0U);
  case CU_POINTER_ATTRIBUTE_MAPPED:
    return give(1U);
  case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
    return give(known.origin == region::kind::allocation ? 1U : 0U);
  default:
    throw refusal{CUDA_ERROR_INVALID_VALUE, "the stand-in does not know this attribute"};
  }
}

} // namespace
} // namespace towpath::stand_in

using namespace towpath;
using namespace towpath::stand_in;

CUresult cuMemAlloc(CUdeviceptr* start, std::size_t size) {
  return call(__func__, needs::context, [&] {
    check_unsafe_call();
    require(size != 0, CUDA_ERROR_INVALID_VALUE, "the size is 0");
    auto* context = current_context();
    const auto backing = std::make_shared<storage>(size, context->gpu);
    *start = reserve_addresses(size, page_bytes);
    add_region({region::kind::allocation, *start, size, context, backing, bit_of(context)});
  });
}

// cuda.h says that a free may wait for queued work, so here it never does.
CUresult cuMemFree(CUdeviceptr start) {
  return call(__func__, needs::context, [&] {
    check_unsafe_call();
    if (region_from(start, region::kind::allocation, "no allocation starts here")
            .backing->is_open_elsewhere())
      report_misuse("cuMemFree", "another process still has the memory open");
    remove_region(start);
    release_addresses(start);
  });
}

CUresult cuMemHostAlloc(void** start, std::size_t size, unsigned flags) {
  return call(__func__, needs::context, [&] {
    check_unsafe_call();
    require(size != 0 && (flags & ~(CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)) == 0,
            CUDA_ERROR_INVALID_VALUE, "the size is 0, or the stand-in does not know a flag");
    *start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    decline_if(*start == MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    ::madvise(*start, size, MADV_DONTFORK);
    std::memset(*start, 0xcd, std::min<std::size_t>(size, 1 << 20));
    add_region({region::kind::host_allocation, gpu::address_of(*start), size, current_context(),
                nullptr, every_gpu});
  });
}

CUresult cuMemFreeHost(void* start) {
  return call(__func__, needs::context, [&] {
    check_unsafe_call();
    ::munmap(start, region_from(gpu::address_of(start), region::kind::host_allocation,
                                "no allocation of pinned memory starts here")
                        .size);
    remove_region(gpu::address_of(start));
  });
}

CUresult cuMemHostRegister(void* pages, std::size_t size, unsigned flags) {
  return call(__func__, needs::context, [&] {
    check_unsafe_call();
    const auto start = gpu::address_of(pages);
    const bool read_only = (flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0;
    const bool portable = (flags & CU_MEMHOSTREGISTER_PORTABLE) != 0;
    require(size != 0 && (flags & ~(CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP |
                                    CU_MEMHOSTREGISTER_READ_ONLY)) == 0,
            CUDA_ERROR_INVALID_VALUE, "the size is 0, or the stand-in does not know a flag");
    require(can_be_pinned(start, start + size, read_only), CUDA_ERROR_INVALID_VALUE,
            "the memory is not mapped, or is read-only and the flags do not say so");
    require(!overlaps_a_region(start, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
            "some of the memory is pinned already");
    auto* context = current_context();
    add_region({region::kind::registration, start, size, context, nullptr,
                portable ? every_gpu : bit_of(context), read_only});
  });
}

CUresult cuMemHostUnregister(void* pages) {
  return call(__func__, needs::context, [&] {
    check_unsafe_call();
    const auto start = gpu::address_of(pages);
    require(region_at(start) != nullptr, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
            "the memory is not registered");
    if (!is_mapped(
            start,
            region_from(start, region::kind::registration, "no registration starts here").size))
      report_misuse("cuMemHostUnregister", "the memory was unmapped while it was registered");
    remove_region(start);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, std::size_t* size, CUdeviceptr inside) {
  return call(__func__, needs::context, [&] {
    const auto* found = region_at(inside);
    if (found == nullptr)
      throw refusal{CUDA_ERROR_NOT_FOUND};
    if (start != nullptr)
      *start = found->start;
    if (size != nullptr)
      *size = found->size;
  });
}

CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute attribute, CUdeviceptr where) {
  return call(__func__, needs::context, [&] { describe(answer, attribute, where, false); });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** answers,
                                CUdeviceptr where) {
  return call(__func__, needs::context, [&] {
    for (unsigned at = 0; at < count; ++at)
      describe(answers[at], attributes[at], where, true);
  });
}

// It only orders the synchronous copies, of which the stand-in has none.
CUresult cuPointerSetAttribute(const void*, CUpointer_attribute attribute, CUdeviceptr where) {
  return call(__func__, needs::context, [&] {
    require(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, CUDA_ERROR_INVALID_VALUE,
            "this attribute cannot be set");
    const auto* found = region_at(where);
    decline_if(found == nullptr, CUDA_ERROR_INVALID_VALUE);
    decline_if(found->origin == region::kind::mapping, CUDA_ERROR_NOT_SUPPORTED);
  });
}
