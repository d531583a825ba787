// Streams and events, over those of the double.

#include "streams.hpp"

#include <towpath/simulator/simulated_gpu.hpp>

#include <atomic>

namespace towpath::stand_in {
namespace {

/// All that a stream had queued at one time.
struct point {
  std::shared_ptr<progress> position;
  std::uint64_t count = 0;
  /// Asking it is what lets the double run work.
  std::shared_ptr<gpu::event> marker;

  bool is_reached() const { return !marker || *marker->reached(); }
};

} // namespace
} // namespace towpath::stand_in

struct CUevent_st {
  CUcontext owner;
  towpath::stand_in::point recorded;
  /// Set if it was last recorded in a capture, along with the stream and its count of steps.
  std::shared_ptr<towpath::stand_in::capture> graph;
  std::shared_ptr<CUstream_st> captured_in;
  std::uint64_t captured = 0;
};

namespace towpath::stand_in {
namespace {

struct tables {
  simulator::simulated_gpus gpus{1};
  std::shared_ptr<gpu::device> device = *gpus.open(0);
  handle_table<CUstream_st> streams;
  handle_table<CUevent_st> events;
  /// By context and thread. A legacy stream is that of no thread.
  std::map<std::pair<CUcontext, std::thread::id>, CUstream> defaults;
  /// A stream that is destroyed still runs what it has queued.
  std::vector<std::shared_ptr<CUstream_st>> destroyed;
};

tables& known = *new tables;

CUstream make_stream(bool blocking) {
  return known.streams.add({current_context(), blocking, std::move(*known.device->make_stream()),
                            std::make_shared<progress>()});
}

void push(CUstream_st& stream, work next) {
  ++stream.position->queued;
  static_cast<void>(known.gpus.enqueue(
      stream.queue->handle(), [next = std::move(next), position = stream.position,
                               context = stream.owner, newest = newest_region()] {
        try {
          if (memory_view memory{context, newest}; !is_broken() && !next(memory))
            return false;
        } catch (const refusal& fault) {
          break_process(fault);
        }
        ++position->done;
        return true;
      }));
}

void push_wait(CUstream_st& stream, const std::shared_ptr<progress>& other, std::uint64_t count) {
  if (other && other->done < count)
    push(stream, [other, count](memory_view&) { return other->done >= count; });
}

/// The legacy stream waits for the blocking streams of its context, and they wait for it.
void take_turn(CUstream_st& stream) {
  const bool legacy = is_legacy(stream);
  if (legacy)
    refuse_in(blocking_capture(stream.owner), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
              "the legacy stream is used while a blocking stream is capturing");
  if (stream.blocking)
    for (const auto& [handle, other] : known.streams.entries())
      if (other->owner == stream.owner && other->blocking && is_legacy(*other) != legacy)
        push_wait(stream, other->position, other->position->queued);
}

point end_of(CUstream_st& stream) {
  take_turn(stream);
  return {stream.position, stream.position->queued, *stream.queue->record()};
}

point awaited_end_of(CUstream_st& stream) {
  refuse_in(stream.capturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "a stream that is capturing cannot be asked or waited for");
  check_unsafe_call();
  return end_of(stream);
}

point awaited_point_of(CUevent handle) {
  const auto event = known.events.at(handle);
  refuse_in(event->graph, CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capture");
  check_unsafe_call();
  return event->recorded;
}

void query(const point& awaited) {
  const bool reached = awaited.is_reached();
  // This does not wait, and fails if the work that has just run did.
  wait_until([] { return true; });
  decline_if(!reached, CUDA_ERROR_NOT_READY);
}

/// Waiting for an event of a capture draws a stream into it, until the origin waits for it in turn.
void wait_in_capture(CUstream_st& stream, const CUevent_st& event) {
  if (!event.graph)
    return refuse_in(stream.capturing, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                     "a capture cannot wait for work outside it");
  require(!event.graph->ended, CUDA_ERROR_CAPTURED_EVENT, "the event's capture has ended");
  if (is_legacy(stream))
    refuse_in(event.graph, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
              "the legacy stream cannot join a capture");
  if (stream.capturing != event.graph)
    refuse_in(stream.capturing, CUDA_ERROR_STREAM_CAPTURE_MERGE, "two captures cannot be merged");
  stream.capturing = event.graph;
  ++stream.captured;
  if (&stream == event.graph->origin)
    event.captured_in->joined = event.captured;
}

} // namespace

handle_table<CUstream_st>& all_streams() {
  return known.streams;
}

std::shared_ptr<CUstream_st> stream_at(CUstream handle) {
  if (handle != nullptr && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD)
    return known.streams.at(handle);
  const auto thread =
      handle == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id{};
  auto& stream = known.defaults[{current_context(), thread}];
  stream = stream != nullptr ? stream : make_stream(true);
  return known.streams.at(stream);
}

bool is_legacy(const CUstream_st& stream) {
  const auto found = known.defaults.find({stream.owner, {}});
  return found != known.defaults.end() && found->second == &stream;
}

void enqueue(CUstream_st& stream, work next) {
  if (stream.capturing) {
    decline_if(stream.capturing->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    ++stream.captured;
    return;
  }
  take_turn(stream);
  push(stream, std::move(next));
}

void synchronize(CUstream_st& stream) {
  wait_until([end = awaited_end_of(stream)] { return end.is_reached(); });
}

} // namespace towpath::stand_in

using namespace towpath::stand_in;

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return call(__func__, needs::context, [&] {
    if (least != nullptr)
      *least = 0;
    if (greatest != nullptr)
      *greatest = -5;
  });
}

// A priority is a hint, and one that is out of range is clamped.
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  return call(__func__, needs::context, [&] {
    require(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "there is no such flag");
    if (priority < 0)
      count("urgent stream");
    *stream = make_stream(flags != CU_STREAM_NON_BLOCKING);
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return cuStreamCreateWithPriority(stream, flags, 0);
}

CUresult cuStreamDestroy(CUstream stream) {
  return call(__func__, needs::context, [&] {
    known.destroyed.push_back(known.streams.remove(stream));
    std::erase_if(known.destroyed,
                  [](const auto& each) { return each->position->done == each->position->queued; });
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return call(__func__, needs::context, [&] { query(awaited_end_of(*stream_at(stream))); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call(__func__, needs::context, [&] { synchronize(*stream_at(stream)); });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent awaited, unsigned flags) {
  return call(__func__, needs::context, [&] {
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the stand-in knows no flags");
    const auto stream = stream_at(handle);
    const auto event = known.events.at(awaited);
    if (stream->capturing || event->graph)
      return wait_in_capture(*stream, *event);
    take_turn(*stream);
    push_wait(*stream, event->recorded.position, event->recorded.count);
  });
}

// With this, a test holds up a stream until it writes to a word of pinned memory.
CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned flags) {
  return call(__func__, needs::context, [&] {
    require(region_at(word) != nullptr && word % 4 == 0 && flags == CU_STREAM_WAIT_VALUE_GEQ,
            CUDA_ERROR_INVALID_VALUE, "the address is wrong, or the stand-in does not know a flag");
    enqueue(*stream_at(stream), [=](memory_view& memory) {
      const std::atomic_ref now{*reinterpret_cast<cuuint32_t*>(memory.reach(word, 4))};
      return static_cast<std::int32_t>(now - value) >= 0;
    });
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return call(__func__, needs::context, [&] {
    require((flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)) == 0,
            CUDA_ERROR_INVALID_VALUE, "the stand-in does not know a flag");
    if ((flags & CU_EVENT_BLOCKING_SYNC) == 0)
      count("spinning event");
    *event = known.events.add({current_context()});
  });
}

CUresult cuEventDestroy(CUevent event) {
  return call(__func__, needs::context, [&] { known.events.remove(event); });
}

CUresult cuEventRecord(CUevent handle, CUstream on) {
  return call(__func__, needs::context, [&] {
    const auto stream = stream_at(on);
    const auto event = known.events.at(handle);
    require(event->owner == stream->owner, CUDA_ERROR_INVALID_HANDLE,
            "the event and the stream are of different contexts");
    *event = stream->capturing
                 ? CUevent_st{event->owner, {}, stream->capturing, stream, stream->captured}
                 : CUevent_st{event->owner, end_of(*stream)};
  });
}

CUresult cuEventQuery(CUevent event) {
  return call(__func__, needs::context, [&] { query(awaited_point_of(event)); });
}

CUresult cuEventSynchronize(CUevent event) {
  return call(__func__, needs::context, [&] {
    count("begun event wait");
    wait_until([end = awaited_point_of(event)] { return end.is_reached(); });
  });
}
