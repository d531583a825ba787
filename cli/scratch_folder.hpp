#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

namespace towpath::cli {

/// A private temporary folder, for what lasts one run.
class scratch_folder {
public:
  /// An empty `parent` is the system's folder for such things.
  explicit scratch_folder(std::filesystem::path parent = {}) {
    std::error_code problem;
    if (parent.empty())
      parent = std::filesystem::temp_directory_path(problem);
    path_ = (problem ? "/tmp" : parent) / "towpath-XXXXXX";
    if (::mkdtemp(path_.data()) == nullptr)
      path_.clear();
  }

  scratch_folder(const scratch_folder&) = delete;
  scratch_folder& operator=(const scratch_folder&) = delete;

  ~scratch_folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  /// Empty after a failure.
  const std::string& path() const { return path_; }

private:
  std::string path_;
};

} // namespace towpath::cli
