#pragma once

#include <towpath/core/gpu/access.hpp>
#include <towpath/kv/kv_call.hpp>

namespace towpath::kv {

/// The ways to a call's `tensors` and `source`.
struct call_gpus {
  gpu::access tensors;
  gpu::access source;
};

/// Notes how far the caller's streams have come, so that what it queues later holds nothing up.
status mark_streams(kv_call& call);

} // namespace towpath::kv
