#pragma once

// A stand-in for NVIDIA's driver, so that core/gpu/cuda/ runs in tests on a machine with no GPU.
// It has two GPUs, and refuses what cuda.h forbids with the code that cuda.h names. Where cuda.h
// leaves a choice, it takes the one that is hardest on the caller. Queued work is run by the
// simulator's double: late, in any order between streams, and only while somebody asks for it.
//
// One lock guards everything, and queued work runs under it. A call that waits lets go of it now
// and then. No state is ever destroyed, since other threads may still call while a process exits.

#include <cuda.h>

#include <functional>
#include <map>
#include <memory>
#include <string_view>

/// A GPU's primary context. There are no others.
struct CUctx_st {
  /// Its number on the machine, which `CUDA_VISIBLE_DEVICES` does not change.
  int gpu = 0;
  CUdevice ordinal = 0;
  bool retained = false;
};

namespace towpath::stand_in {

inline constexpr int compute_capability = 90;

/// Thrown within a call, and by queued work.
struct refusal {
  CUresult code;
  /// Set if no correct program meets this refusal.
  const char* misuse = nullptr;
};

/// For a rule that the caller must keep.
inline void require(bool holds, CUresult code, const char* misuse) {
  if (!holds)
    throw refusal{code, misuse};
}

/// For an answer that the caller cannot foresee.
inline void decline_if(bool holds, CUresult code) {
  if (holds)
    throw refusal{code};
}

/// Writes a line to stderr, which fails the test even if the caller ignores the error's code.
void report_misuse(std::string_view where, std::string_view what);

enum class needs { nothing, driver, context };

/// Runs the body of one of the driver's functions under the lock.
CUresult call(std::string_view function, needs wanted, const std::function<void()>& body);

/// Asks `done` until it is true, and lets other threads call in between.
void wait_until(const std::function<bool()>& done);

void count(std::string_view name);

/// From now on, every call that needs a context fails with this code, and no more work runs.
void break_process(const refusal& fault);
bool is_broken();

CUcontext current_context();

/// Fails unless this process sees such a GPU.
CUcontext context_of(CUdevice ordinal);
bool is_visible(int gpu);

/// The objects of one kind whose handles are valid.
template <class T>
class handle_table {
public:
  T* add(T made) {
    const auto owned = std::make_shared<T>(std::move(made));
    return entries_.emplace(owned.get(), owned).first->second.get();
  }

  /// The object outlives its handle for a caller that is still waiting on it.
  std::shared_ptr<T> at(const void* handle) const {
    const auto found = entries_.find(handle);
    require(found != entries_.end(), CUDA_ERROR_INVALID_HANDLE,
            "the handle was destroyed, or never made");
    return found->second;
  }

  std::shared_ptr<T> remove(const void* handle) {
    auto removed = at(handle);
    entries_.erase(handle);
    return removed;
  }

  const auto& entries() const { return entries_; }

private:
  std::map<const void*, std::shared_ptr<T>> entries_;
};

} // namespace towpath::stand_in
