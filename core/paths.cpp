#include <towpath/core/paths.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include <pwd.h>
#include <unistd.h>

namespace towpath {
namespace {

bool is_word(std::string_view text, std::string_view others) {
  const auto allowed = [others](unsigned char letter) {
    return std::isalnum(letter) != 0 || others.find(static_cast<char>(letter)) != others.npos;
  };
  return !text.empty() && std::isalpha(static_cast<unsigned char>(text[0])) != 0 &&
         std::ranges::all_of(text, allowed);
}

/// An empty `user` is this process's.
std::string listed_home(const std::string& user) {
  passwd entry{};
  passwd* found = nullptr;
  std::string space(16384, '\0');
  if (user.empty())
    ::getpwuid_r(::geteuid(), &entry, space.data(), space.size(), &found);
  else
    ::getpwnam_r(user.c_str(), &entry, space.data(), space.size(), &found);
  return found != nullptr ? found->pw_dir : "";
}

result<std::string> expand_home(std::string_view text) {
  const auto slash = std::min(text.find('/'), text.size());
  const std::string user{text.substr(1, slash - 1)};
  const auto home = user.empty() ? home_folder() : listed_home(user);
  if (home.empty())
    return fail(errc::invalid_argument,
                "{} starts in the home folder of {}, who has none; give the whole path",
                quote(text), user.empty() ? "this user" : "the user " + quote(user));
  return home + std::string{text.substr(slash)};
}

result<std::string> path_in_url(std::string_view url) {
  auto rest = url.substr(url.find(':') + 1);
  if (rest.starts_with("//localhost/") || rest.starts_with("///"))
    rest.remove_prefix(rest.find('/', 2));
  else if (rest.starts_with("//"))
    return fail(errc::invalid_argument,
                "{} names a host; write file:///PATH with three slashes, or just the path",
                quote(url));
  std::string path;
  for (; !rest.empty(); rest.remove_prefix(1)) {
    const auto digits = rest.substr(1, 2);
    unsigned char code = 0;
    const bool is_escape =
        rest[0] == '%' && digits.size() == 2 &&
        std::from_chars(digits.begin(), digits.end(), code, 16).ptr == digits.end();
    path += is_escape ? static_cast<char>(code) : rest[0];
    rest.remove_prefix(is_escape ? 2 : 0);
  }
  return path;
}

/// The path as far as its first part that a shell would have replaced. Empty if it has none.
std::string up_to_variable(const std::string& path) {
  for (std::size_t begin = 0, end = 0; begin < path.size(); begin = end + 1) {
    end = std::min(path.find('/', begin), path.size());
    const auto part = std::string_view{path}.substr(begin, end - begin);
    if ((part.starts_with('$') && is_word(part.substr(1), "_")) || part.find("${") != part.npos)
      return path.substr(0, end);
  }
  return {};
}

} // namespace

std::string environment_variable(const char* name) {
  const char* value = ::secure_getenv(name);
  return value != nullptr ? value : "";
}

std::string home_folder() {
  const auto home = environment_variable("HOME");
  return home.empty() ? listed_home("") : home;
}

result<std::string> expand_path(std::string_view text) {
  const bool is_file_url = lower_case(text.substr(0, 6)) == "file:/";
  if (const auto mark = text.find("://");
      !is_file_url && mark != text.npos && is_word(text.substr(0, mark), "+.-"))
    return fail(errc::invalid_argument, "a path is needed here, and no URL like {}",
                quote(text.substr(0, mark + 3)));
  TOWPATH_TRY(path, is_file_url             ? path_in_url(text)
                    : text.starts_with('~') ? expand_home(text)
                                            : std::string{text});
  if (const auto part = up_to_variable(path); !part.empty() && ::access(part.c_str(), F_OK) != 0)
    return fail(errc::invalid_argument,
                "variables are not expanded in {}; write the value, or make the folder first if "
                "that is its name",
                quote(text));
  return path;
}

} // namespace towpath
