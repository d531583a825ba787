#include <towpath/core/text_file.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/paths.hpp>
#include <towpath/core/units.hpp>

#include <array>

#include <fcntl.h>
#include <iconv.h>
#include <sys/stat.h>

namespace towpath {
namespace {

result<std::string> read_bytes(const std::string& path, std::uint64_t limit) {
  const unique_fd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  struct stat facts {};
  if (!file || ::fstat(file.get(), &facts) != 0)
    return fail_errno(errc::invalid_argument, "cannot open it");
  std::string bytes;
  std::array<char, 65536> buffer{};
  while (std::max<std::uint64_t>(facts.st_size, bytes.size()) <= limit) {
    const auto count = ::read(file.get(), buffer.data(), buffer.size());
    if (count == 0)
      return bytes;
    if (count > 0)
      bytes.append(buffer.data(), count);
    else if (errno != EINTR)
      return fail_errno(errc::invalid_argument, "cannot read it");
  }
  return fail(errc::invalid_argument, "the file is larger than the limit of {}",
              format_size(limit));
}

/// The encoding of a UTF-16 file, told by its mark or by a first character that is ASCII.
const char* wide_encoding(std::string_view bytes) {
  if (bytes.size() < 2)
    return nullptr;
  if (bytes.starts_with("\xff\xfe") || (bytes[0] != 0 && bytes[1] == 0))
    return "UTF-16LE";
  if (bytes.starts_with("\xfe\xff") || (bytes[0] == 0 && bytes[1] != 0))
    return "UTF-16BE";
  return nullptr;
}

status convert_to_utf8(std::string& text, const char* encoding) {
  auto* converter = ::iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(converter) == -1)
    return fail(errc::invalid_argument, "cannot read {}; save the file as UTF-8", encoding);
  std::string converted(text.size() * 2, '\0');
  auto* in = text.data();
  auto* out = converted.data();
  auto in_left = text.size();
  auto out_left = converted.size();
  ::iconv(converter, &in, &in_left, &out, &out_left);
  ::iconv_close(converter);
  if (in_left != 0)
    return fail(errc::invalid_argument, "the file is neither UTF-8 nor UTF-16 text");
  converted.resize(converted.size() - out_left);
  text = std::move(converted);
  return {};
}

/// Also drops marks at the start of later lines, which joining two files leaves there.
void normalise_lines(std::string& text) {
  constexpr std::string_view mark = "\xef\xbb\xbf";
  std::size_t kept = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if ((kept == 0 || text[kept - 1] == '\n') && text.compare(i, mark.size(), mark) == 0)
      i += mark.size() - 1;
    else if (text[i] != '\r')
      text[kept++] = text[i];
    else if (text[i + 1] != '\n')
      text[kept++] = '\n';
  }
  text.resize(kept);
}

} // namespace

result<std::string> read_text_file(const std::string& path, std::uint64_t limit) {
  TOWPATH_TRY(expanded, expand_path(path));
  auto text = read_bytes(expanded, limit);
  if (!text)
    return about(path, text.error());
  return decode_text(std::move(*text), path);
}

result<std::string> decode_text(std::string bytes, const std::string& name) {
  if (const auto* encoding = wide_encoding(bytes))
    if (auto converted = convert_to_utf8(bytes, encoding); !converted)
      return about(name, converted.error());
  normalise_lines(bytes);
  return bytes;
}

} // namespace towpath
