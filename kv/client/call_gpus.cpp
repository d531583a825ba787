#include <towpath/kv/client/call_gpus.hpp>

#include <towpath/core/fail.hpp>

namespace towpath::kv {

status mark_streams(kv_call& call) {
  if (call.gpus)
    return {};
  call_gpus found;
  const auto mark = [&call](const kv_tensors& tensors, gpu::access& into) -> status {
    for (const auto& layer : tensors.layers())
      for (const auto* half : {&layer.keys, &layer.values})
        TOWPATH_CHECK(
            into.add({.device = half->device, .stream = call.stream.value_or(half->stream)}));
    return {};
  };
  TOWPATH_CHECK(mark(call.tensors, found.tensors));
  TOWPATH_CHECK(mark(call.source, found.source));
  if (found.tensors || found.source)
    call.gpus = std::make_shared<call_gpus>(std::move(found));
  return {};
}

} // namespace towpath::kv
