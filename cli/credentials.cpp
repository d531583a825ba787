#include <towpath/cli/commands.hpp>

#include <towpath/cli/output.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/transports/net/tls.hpp>

#include <array>
#include <filesystem>

namespace towpath::cli {

status create_credentials(const std::string& folder) {
  TOWPATH_TRY(files, credentials::locate(folder));
  std::error_code ignored;
  for (const auto& path : {files.authority_file(), files.certificate_file(), files.key_file()})
    if (std::filesystem::exists(path, ignored))
      return fail(errc::invalid_argument,
                  "{} exists; to replace it, use `towpath credentials rotate`", path);
  TOWPATH_CHECK(files.create_if_missing());
  return print(fmt::format("made credentials in {}; copy the folder to every node and client\n",
                           printable(files.folder)));
}

status rotate_credentials(const std::string& folder) {
  constexpr std::array<std::string_view, 3> steps{"the old and the new credentials are trusted",
                                                  "the new credentials are in use",
                                                  "the old credentials are refused"};
  TOWPATH_TRY(files, credentials::locate(folder));
  TOWPATH_TRY(step, files.rotate());
  const auto number = static_cast<std::size_t>(step);
  return print(fmt::format(
      "step {} of 3: {}\ncopy {} to every node and client, and restart the nodes one by one{}\n",
      number + 1, steps.at(number), printable(files.folder),
      step == credentials::rotation::done ? "" : "; then run this again"));
}

} // namespace towpath::cli
