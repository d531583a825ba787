// A GPU's memory for other processes, and for network cards.

#include "memory.hpp"

using namespace towpath::stand_in;

static_assert(sizeof(storage_name) <= sizeof(CUipcMemHandle));

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr start) {
  return call(__func__, needs::context, [&] {
    const auto* found = region_at(start);
    // A caller is often handed memory that is not from `cuMemAlloc`, and learns of it only here.
    decline_if(found != nullptr && found->origin != region::kind::allocation,
               CUDA_ERROR_INVALID_VALUE);
    const auto& name =
        region_from(start, region::kind::allocation, "no allocation starts here").backing->name();
    *handle = {};
    std::memcpy(handle, &name, offsetof(storage_name, gpu) + sizeof name.gpu);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* start, CUipcMemHandle handle, unsigned flags) {
  return call(__func__, needs::context, [&] {
    require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, CUDA_ERROR_INVALID_VALUE,
            "the flags must be CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS");
    storage_name name{};
    std::memcpy(&name, &handle, sizeof name);
    decline_if(name.stamp == 0, CUDA_ERROR_INVALID_HANDLE);
    decline_if(name.process == ::getpid(), CUDA_ERROR_INVALID_CONTEXT);
    decline_if(!is_visible(name.gpu), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    auto* context = current_context();
    for (const auto& [where, each] : all_regions())
      if (each.origin == region::kind::import && each.owner == context &&
          each.backing->name().stamp == name.stamp) {
        ++region_at(*start = where)->times_opened;
        return;
      }
    const auto backing = std::make_shared<storage>(name);
    *start = reserve_addresses(name.size, page_bytes);
    add_region({region::kind::import, *start, name.size, context, backing, bit_of(context)})
        .times_opened = 1;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr start) {
  return call(__func__, needs::context, [&] {
    auto& opened = region_from(start, region::kind::import, "no opened memory starts here");
    require(opened.owner == current_context(), CUDA_ERROR_INVALID_CONTEXT,
            "another context has opened the memory");
    if (--opened.times_opened != 0)
      return;
    remove_region(start);
    release_addresses(start);
  });
}

// In place of a dma-buf, it gives a file whose position is at the range's first byte.
CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr start, std::size_t size,
                                       CUmemRangeHandleType type, unsigned long long flags) {
  return call(__func__, needs::context, [&] {
    require(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && flags == 0, CUDA_ERROR_INVALID_VALUE,
            "the stand-in does not know this type, or a flag");
    require(size != 0 && (start | size) % page_bytes == 0, CUDA_ERROR_INVALID_VALUE,
            "the range is not aligned to the host's pages");
    const auto* found = region_at(start);
    if (found == nullptr || !found->backing)
      throw refusal{CUDA_ERROR_INVALID_VALUE, "the range is not in a GPU's memory"};
    const bool fits = start + size <= whole_pages(found->end());
    decline_if(found->origin == region::kind::import ||
                   (found->origin == region::kind::mapping && !fits),
               CUDA_ERROR_NOT_SUPPORTED);
    require(fits, CUDA_ERROR_INVALID_VALUE, "the range overruns its allocation");
    *static_cast<int*>(handle) = found->backing->open_at(start - found->start).release();
  });
}
