#pragma once

#include <towpath/core/fail.hpp>

#include <dlfcn.h>

namespace towpath {

/// A library that is found at run time, so that its absence is a reason and no failure to start.
/// It stays loaded.
class shared_library {
public:
  explicit shared_library(const char* file) : file_(file), handle_(::dlopen(file, RTLD_NOW)) {}

  /// The one of these versions that the process has loaded, or else the first that is installed.
  static shared_library any_of(std::initializer_list<const char*> files) {
    for (const int only_if_loaded : {RTLD_NOLOAD, 0})
      for (const auto* file : files)
        if (::dlopen(file, RTLD_NOW | only_if_loaded) != nullptr)
          return shared_library{file};
    return shared_library{*files.begin()};
  }

  /// Converts to a pointer to any function.
  struct symbol {
    void* address;

    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  symbol find(const char* name) {
    void* address = handle_ != nullptr ? ::dlsym(handle_, name) : nullptr;
    missing_ = address == nullptr ? name : missing_;
    return {address};
  }

  /// Whether the library and all that was asked of it exist.
  status check() const {
    const auto name = file_.substr(0, file_.find('.'));
    if (handle_ == nullptr)
      return fail(errc::no_capable_backend, "{} is not installed", name);
    if (missing_ != nullptr)
      return fail(errc::no_capable_backend, "{} is too old: it lacks {}", name, missing_);
    return {};
  }

private:
  std::string_view file_;
  void* handle_;
  const char* missing_ = nullptr;
};

/// A table of functions from its member `library`, which is loaded on first use.
template <class Table>
result<const Table*> load_table() {
  static const Table table;
  TOWPATH_CHECK(table.library.check());
  return &table;
}

} // namespace towpath
