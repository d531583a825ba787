// A storage tier of one's own, which keeps each block in a file of a folder.

#pragma once

#include <towpath/kv/object_medium.hpp>

#include <filesystem>
#include <fstream>

// An exception from any of these calls makes the tier unhealthy, as an error does.
class folder_tier final : public towpath::object_medium {
public:
  explicit folder_tier(std::filesystem::path folder) : folder_(std::move(folder)) {
    std::filesystem::create_directories(folder_);
  }

  towpath::result<std::vector<std::string>> names(towpath::time_point) override {
    std::vector<std::string> found;
    for (const auto& file : std::filesystem::directory_iterator{folder_})
      found.push_back(file.path().filename());
    return found;
  }

  towpath::status put(const std::string& name, std::span<const std::byte> bytes) override {
    std::ofstream file{folder_ / name, std::ios::binary};
    file.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
    if (!file.flush())
      return towpath::error{towpath::errc::io, "cannot write to " + folder_.string()};
    return {};
  }

  towpath::status get(const std::string& name, const towpath::object_reader& reader) override {
    std::ifstream file{folder_ / name, std::ios::binary};
    std::vector<char> part(1 << 16);
    for (std::uint64_t position = 0; file; position += part.size()) {
      file.read(part.data(), std::ssize(part));
      if (!reader.receive(position, std::as_bytes(std::span{part}.first(file.gcount()))))
        break;
    }
    return {};
  }

  towpath::status remove(const std::string& name) override {
    std::filesystem::remove(folder_ / name);
    return {};
  }

private:
  std::filesystem::path folder_;
};

inline towpath::status register_folder_tier() {
  const auto open = [](const towpath::tier_settings& tier) {
    return std::make_shared<folder_tier>(tier.settings.at("path"));
  };
  const auto check = [](const towpath::tier_settings& tier) -> towpath::status {
    if (!tier.settings.contains("path"))
      return towpath::error{towpath::errc::invalid_argument, "it needs a path"};
    return {};
  };
  return towpath::register_tier({.name = "folder", .keys = {"path"}, .open = open, .check = check});
}
