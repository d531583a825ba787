// A library to preload, which makes a program run out of something:
//   FAIL="KIND N HOW"
// KIND is thread, descriptor, mapping or allocation, and the Nth such call since `main` fails.
// HOW is `once`, or `onward` for a shortage that lasts. Memory that is freed in a lasting shortage
// can be had again, as under a real limit. The library says "injected" on stdout when it begins.

#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,cert-dcl50-cpp,readability-*)
extern "C" {
void* __libc_malloc(std::size_t);
void* __libc_calloc(std::size_t, std::size_t);
void* __libc_realloc(void*, std::size_t);
void __libc_free(void*);
}

namespace {

enum kind : char { none = 0, thread = 't', descriptor = 'd', mapping = 'm', allocation = 'a' };

kind failing = none;
long first = 0;
bool lasts = false;
std::atomic<long> calls{0};
std::atomic<long> freed_bytes{0};
[[gnu::tls_model("initial-exec")]] thread_local bool is_registering = false;
[[gnu::tls_model("initial-exec")]] thread_local bool has_just_freed = false;
int (*real_main)(int, char**, char**) = nullptr;

bool fails(kind which, int code, long bytes = 0) {
  if (which != failing || (is_registering && (calls < first || has_just_freed)))
    return false;
  const auto number = ++calls;
  if (number < first || (number > first && !lasts))
    return false;
  if (number == first) {
    constexpr std::string_view mark = "injected\n";
    [[maybe_unused]] const auto ignored = ::write(STDOUT_FILENO, mark.data(), mark.size());
  } else if (which == allocation) {
    if (freed_bytes.fetch_sub(bytes) >= bytes)
      return false;
    freed_bytes += bytes;
  }
  errno = code;
  return true;
}

bool has_no_memory(std::size_t bytes) {
  const bool has_failed = fails(allocation, ENOMEM, static_cast<long>(bytes));
  has_just_freed = false;
  return has_failed;
}

void give_back(void* memory) {
  has_just_freed = failing == allocation && ::malloc_usable_size(memory) >= 4096;
  if (failing == allocation && calls >= first)
    freed_bytes += static_cast<long>(::malloc_usable_size(memory));
}

template <class Result, class... Arguments>
Result call_real(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(::dlsym(RTLD_NEXT, name))(arguments...);
}

int armed_main(int count, char** arguments, char** environment) {
  if (const char* order = std::getenv("FAIL")) { // NOLINT(concurrency-mt-unsafe)
    char* rest = nullptr;
    first = std::strtol(std::strchr(order, ' '), &rest, 10);
    lasts = std::string_view{rest} == " onward";
    failing = static_cast<kind>(order[0]);
  }
  const int code = real_main(count, arguments, environment);
  failing = none;
  return code;
}

} // namespace

// Each passes on six words, which covers the arguments of all these functions.
#define FAILING(name, result, which, code, failure)                                                \
  extern "C" result failing_##name(long, long, long, long, long, long) __asm__(#name);             \
  result failing_##name(long a, long b, long c, long d, long e, long f) {                          \
    return fails(which, code) ? (failure) : call_real<result>(#name, a, b, c, d, e, f);            \
  }

FAILING(pthread_create, int, thread, EAGAIN, EAGAIN)
FAILING(mmap, long, mapping, ENOMEM, -1)
FAILING(mmap64, long, mapping, ENOMEM, -1)
FAILING(mremap, long, mapping, ENOMEM, -1)
FAILING(fopen, long, descriptor, EMFILE, 0)
FAILING(fopen64, long, descriptor, EMFILE, 0)
FAILING(opendir, long, descriptor, EMFILE, 0)
FAILING(open, int, descriptor, EMFILE, -1)
FAILING(open64, int, descriptor, EMFILE, -1)
FAILING(openat, int, descriptor, EMFILE, -1)
FAILING(socket, int, descriptor, EMFILE, -1)
FAILING(socketpair, int, descriptor, EMFILE, -1)
FAILING(accept, int, descriptor, EMFILE, -1)
FAILING(accept4, int, descriptor, EMFILE, -1)
FAILING(pipe, int, descriptor, EMFILE, -1)
FAILING(pipe2, int, descriptor, EMFILE, -1)
FAILING(epoll_create1, int, descriptor, EMFILE, -1)
FAILING(eventfd, int, descriptor, EMFILE, -1)
FAILING(timerfd_create, int, descriptor, EMFILE, -1)
FAILING(memfd_create, int, descriptor, EMFILE, -1)

extern "C" {

void* malloc(std::size_t size) noexcept {
  return has_no_memory(size) ? nullptr : __libc_malloc(size);
}

void* calloc(std::size_t count, std::size_t size) noexcept {
  return has_no_memory(count * size) ? nullptr : __libc_calloc(count, size);
}

void* realloc(void* memory, std::size_t size) noexcept {
  if (has_no_memory(size))
    return nullptr;
  give_back(memory);
  return __libc_realloc(memory, size);
}

void free(void* memory) noexcept {
  give_back(memory);
  __libc_free(memory);
}

/// glibc aborts if its allocation here fails, which no program can help. So a shortage does not
/// begin with that one. One that has begun applies to it, unless the thread has just freed a page,
/// which it may have done a moment before another thread began the shortage.
int __cxa_thread_atexit_impl(void (*destructor)(void*), void* object, void* module) {
  is_registering = true;
  const int outcome = call_real<int>("__cxa_thread_atexit_impl", destructor, object, module);
  is_registering = false;
  return outcome;
}

int __libc_start_main(int (*program)(int, char**, char**), int count, char** arguments, void* init,
                      void* fini, void* loader_fini, void* stack_end) {
  real_main = program;
  return call_real<int>("__libc_start_main", armed_main, count, arguments, init, fini, loader_fini,
                        stack_end);
}

} // extern "C"
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,cert-dcl50-cpp,readability-*)
