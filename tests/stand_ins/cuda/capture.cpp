// The rules of capturing a graph, which an engine may do on any thread while Towpath works.

#include "streams.hpp"

namespace towpath::stand_in {
namespace {

thread_local CUstreamCaptureMode own_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool forbids_this_thread(const capture& graph) {
  if (own_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
    return false;
  if (graph.thread == std::this_thread::get_id())
    return graph.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  return own_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && graph.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

} // namespace

void refuse_in(const std::shared_ptr<capture>& graph, CUresult code, const char* misuse) {
  if (!graph)
    return;
  graph->invalidated = true;
  throw refusal{code, misuse};
}

void check_unsafe_call() {
  for (const auto& [handle, stream] : all_streams().entries())
    if (stream->capturing && forbids_this_thread(*stream->capturing))
      refuse_in(stream->capturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                "this thread's capture mode forbids the call during a capture");
}

std::shared_ptr<capture> blocking_capture(CUcontext context) {
  for (const auto& [handle, stream] : all_streams().entries())
    if (stream->owner == context && stream->blocking && stream->capturing)
      return stream->capturing;
  return nullptr;
}

} // namespace towpath::stand_in

using namespace towpath::stand_in;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call(__func__, needs::driver, [&] { std::swap(own_mode, *mode); });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return call(__func__, needs::context, [&] {
    const auto stream = stream_at(handle);
    require(!is_legacy(*stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "the legacy stream cannot capture");
    require(!stream->capturing, CUDA_ERROR_ILLEGAL_STATE, "the stream is capturing already");
    stream->capturing = std::make_shared<capture>(capture{stream.get(), mode});
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return call(__func__, needs::context, [&] {
    const auto stream = stream_at(handle);
    decline_if(is_legacy(*stream) && blocking_capture(stream->owner),
               CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    *status = !stream->capturing               ? CU_STREAM_CAPTURE_STATUS_NONE
              : stream->capturing->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                               : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
}

// The graph is always null, since nothing here could launch it.
CUresult cuStreamEndCapture(CUstream handle, CUgraph* made) {
  return call(__func__, needs::context, [&] {
    *made = nullptr;
    const auto origin = stream_at(handle);
    const auto graph = origin->capturing;
    require(graph != nullptr, CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    require(graph->origin == origin.get(), CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
            "the capture began in another stream");
    require(graph->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
                graph->thread == std::this_thread::get_id(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread");
    bool joined = true;
    for (const auto& [other, stream] : all_streams().entries())
      if (stream->capturing == graph) {
        joined = joined && (stream == origin || stream->joined == stream->captured);
        stream->capturing = nullptr;
      }
    graph->ended = true;
    decline_if(graph->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    require(joined, CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
            "a stream was drawn into the capture, and has not been joined");
  });
}
