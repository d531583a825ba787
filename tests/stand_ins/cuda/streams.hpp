#pragma once

#include "memory.hpp"

#include <thread>

namespace towpath::stand_in {

/// A graph that is being captured. It is only checked, and can never be launched.
struct capture {
  CUstream origin;
  CUstreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false;
  bool ended = false;
};

/// How far a stream has come. Waits in other streams share it.
struct progress {
  std::uint64_t queued = 0;
  std::uint64_t done = 0;
};

/// It returns false to be tried again later, and throws a `refusal` for a fault on the GPU.
using work = std::function<bool(memory_view&)>;

} // namespace towpath::stand_in

struct CUstream_st {
  CUcontext owner;
  /// Whether it takes turns with the legacy stream.
  bool blocking;
  std::unique_ptr<towpath::gpu::stream> queue;
  std::shared_ptr<towpath::stand_in::progress> position;
  std::shared_ptr<towpath::stand_in::capture> capturing;
  /// While capturing: a count of its steps, and how many of them the origin has waited for.
  std::uint64_t captured = 0;
  std::uint64_t joined = 0;
};

namespace towpath::stand_in {

handle_table<CUstream_st>& all_streams();

/// It knows the handles of the default streams too.
std::shared_ptr<CUstream_st> stream_at(CUstream handle);
bool is_legacy(const CUstream_st& stream);

/// Queues work, or adds it to the graph that the stream is capturing.
void enqueue(CUstream_st& stream, work next);

void synchronize(CUstream_st& stream);

/// Refuses a call that could spoil a capture, unless this thread's capture mode allows it.
void check_unsafe_call();

/// For a call that conflicts with a capture in every mode, if there is one.
void refuse_in(const std::shared_ptr<capture>& graph, CUresult code, const char* misuse);

/// The capture of a blocking stream of this context, which makes its legacy stream unusable.
std::shared_ptr<capture> blocking_capture(CUcontext context);

} // namespace towpath::stand_in
