#include <towpath/transports/net/credentials.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/paths.hpp>
#include <towpath/core/random.hpp>
#include <towpath/transports/net/openssl.hpp>

#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <filesystem>
#include <fstream>
#include <vector>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

namespace towpath {
namespace {

using key_ptr = openssl_ptr<EVP_PKEY, EVP_PKEY_free>;
using certificate_ptr = openssl_ptr<X509, X509_free>;

constexpr int valid_days = 20 * 365;

bool add_extension(X509* certificate, int id, const char* value) {
  const openssl_ptr<X509_EXTENSION, X509_EXTENSION_free> extension{
      X509V3_EXT_conf_nid(nullptr, nullptr, id, value)};
  return extension && X509_add_ext(certificate, extension.get(), -1) == 1;
}

/// With no `issuer`, makes an authority that signs itself. Null after a failure.
certificate_ptr issue(const std::string& name, EVP_PKEY* key, X509* issuer, EVP_PKEY* signer) {
  certificate_ptr made{X509_new()};
  auto* self = made.get();
  const bool authority = issuer == nullptr;
  const bool done =
      self != nullptr && key != nullptr && X509_set_version(self, X509_VERSION_3) == 1 &&
      ASN1_INTEGER_set(X509_get_serialNumber(self), authority ? 1 : 2) == 1 &&
      // A day early, for machines whose clocks lag.
      X509_time_adj_ex(X509_getm_notBefore(self), -1, 0, nullptr) != nullptr &&
      X509_time_adj_ex(X509_getm_notAfter(self), valid_days, 0, nullptr) != nullptr &&
      X509_NAME_add_entry_by_txt(X509_get_subject_name(self), "CN", MBSTRING_ASC,
                                 reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1,
                                 0) == 1 &&
      X509_set_issuer_name(self, X509_get_subject_name(authority ? self : issuer)) == 1 &&
      X509_set_pubkey(self, key) == 1 &&
      add_extension(self, NID_basic_constraints, authority ? "critical,CA:TRUE" : "CA:FALSE") &&
      add_extension(self, NID_key_usage, authority ? "keyCertSign" : "digitalSignature") &&
      X509_sign(self, signer, EVP_sha256()) > 0;
  return done ? std::move(made) : nullptr;
}

template <class Write>
status write_file(const std::string& path, Write write) {
  const unique_fd file{
      ::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600)};
  const openssl_ptr<BIO, BIO_free> sink{file ? BIO_new_fd(file.get(), BIO_NOCLOSE) : nullptr};
  if (!sink || write(sink.get()) != 1 || ::fsync(file.get()) != 0)
    return fail_errno(errc::io, "cannot write {}", path);
  return {};
}

status write_text(const std::string& path, const std::string& text) {
  return write_file(path, [&text](BIO* sink) {
    return BIO_puts(sink, text.c_str()) == std::ssize(text) ? 1 : 0;
  });
}

status generate(const credentials& files) {
  const key_ptr authority_key{EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256")};
  const key_ptr member_key{EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256")};
  const auto cluster = "towpath " + random_token(8);
  const auto authority = issue(cluster, authority_key.get(), nullptr, authority_key.get());
  const auto member =
      authority ? issue(cluster + " member", member_key.get(), authority.get(), authority_key.get())
                : nullptr;
  if (!member)
    return fail(errc::io, "cannot make credentials: {}", take_openssl_error());
  // The authority's key is not kept, so nobody can add to this cluster except by copying the files.
  TOWPATH_CHECK(write_file(files.key_file(), [&](BIO* sink) {
    return PEM_write_bio_PrivateKey(sink, member_key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  }));
  TOWPATH_CHECK(write_file(files.certificate_file(),
                           [&](BIO* sink) { return PEM_write_bio_X509(sink, member.get()); }));
  return write_file(files.authority_file(),
                    [&](BIO* sink) { return PEM_write_bio_X509(sink, authority.get()); });
}

bool exists(const std::string& path) {
  return ::access(path.c_str(), F_OK) == 0;
}

/// Best effort, since some shared file systems have no locks.
unique_fd lock_folder(const std::string& folder) {
  unique_fd lock{::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  ::flock(lock.get(), LOCK_EX);
  return lock;
}

result<std::string> read_file(const std::string& path) {
  std::ifstream file{path};
  if (!file)
    return fail_errno(errc::invalid_argument, "cannot read the credentials file {}", path);
  return std::string{std::istreambuf_iterator{file}, {}};
}

/// It keeps the file's owner and mode, by which other users may have been admitted.
status replace_file(const std::string& path, const std::string& text) {
  const auto draft = path + ".new";
  TOWPATH_CHECK(write_text(draft, text));
  struct stat facts {};
  if (::stat(path.c_str(), &facts) != 0 ||
      ::chown(draft.c_str(), facts.st_uid, facts.st_gid) != 0 ||
      ::chmod(draft.c_str(), facts.st_mode) != 0 || ::rename(draft.c_str(), path.c_str()) != 0)
    return fail_errno(errc::io, "cannot write {}", path);
  return {};
}

/// Makes a set of files in `own`, and renames that folder to `chosen` unless another has been.
status propose(const credentials& own, const credentials& chosen) {
  if (::mkdir(own.folder.c_str(), 0700) != 0)
    return fail_errno(errc::io, "cannot write there");
  TOWPATH_CHECK(generate(own));
  if (::rename(own.folder.c_str(), chosen.folder.c_str()) != 0 && errno != ENOTEMPTY &&
      errno != EEXIST)
    return fail_errno(errc::io, "cannot rename a folder there");
  return {};
}

/// Copies the chosen files into place, the authority last. A set that was chosen after another was
/// complete is left unused.
status install(const credentials& chosen, const credentials& files, const std::string& draft) {
  std::vector<std::pair<std::string, std::string>> copies;
  for (const auto file :
       {&credentials::key_file, &credentials::certificate_file, &credentials::authority_file}) {
    TOWPATH_TRY(text, read_file((chosen.*file)()));
    copies.emplace_back((files.*file)(), text);
  }
  if (exists(files.authority_file()))
    return {};
  for (const auto& [path, text] : copies) {
    TOWPATH_CHECK(write_text(draft, text));
    if (::rename(draft.c_str(), path.c_str()) != 0)
      return fail_errno(errc::io, "cannot write {}", path);
  }
  log(log_level::info, "made new credentials in {}", files.folder);
  return {};
}

/// The machines of a cluster often share a home folder, and start at once. Locks do not hold
/// between them, but only one can rename its folder to a given name, and all then copy from that.
status create(const credentials& files) {
  std::error_code problem;
  if (std::filesystem::create_directories(files.folder, problem))
    ::chmod(files.folder.c_str(), 0700);
  if (problem)
    return fail(errc::io, "{}", problem.message());
  // The last release relies on the lock alone.
  const auto lock = lock_folder(files.folder);
  const credentials chosen{files.folder + "/.chosen"};
  const credentials own{files.folder + "/.draft-" + random_token(8)};
  const bool has_some = exists(files.certificate_file()) || exists(files.key_file());
  const bool is_chosen = exists(chosen.authority_file());
  if (has_some && !is_chosen)
    return {};
  auto outcome = is_chosen ? status{} : propose(own, chosen);
  std::filesystem::remove_all(own.folder, problem);
  if (outcome)
    outcome = install(chosen, files, own.folder);
  std::filesystem::remove(own.folder, problem);
  if (!exists(files.authority_file()))
    return outcome;
  std::filesystem::remove_all(chosen.folder, problem);
  return {};
}

result<std::string> folder_for(const std::string& given) {
  if (!given.empty())
    return given;
  if (auto named = environment_variable("TOWPATH_CREDENTIALS"); !named.empty())
    return named;
  if (const auto config = environment_variable("XDG_CONFIG_HOME"); !config.empty())
    return config + "/towpath/credentials";
  if (const auto home = home_folder(); !home.empty())
    return home + "/.config/towpath/credentials";
  return fail(errc::invalid_argument,
              "this user has no home folder for credentials; set TOWPATH_CREDENTIALS");
}

} // namespace

result<credentials> credentials::locate(const std::string& given) {
  TOWPATH_TRY(named, folder_for(given));
  const auto folder = expand_path(named);
  if (!folder)
    return about("the credentials folder", folder.error());
  return credentials{*folder};
}

status credentials::create_if_missing() const {
  if (exists(authority_file()))
    return {};
  if (const auto made = create(*this); !made)
    return fail(made.error().code,
                "cannot make credentials in {}: {}; set TOWPATH_CREDENTIALS or the credentials "
                "setting to a folder that can be written, or that has the cluster's",
                folder, made.error().message);
  return {};
}

/// The files alone say which step is next, so one that was cut short is simply taken again.
result<credentials::rotation> credentials::rotate() const {
  TOWPATH_TRY(trusted, read_file(authority_file()));
  const auto lock = lock_folder(folder);
  const credentials next{folder + "/next"};
  TOWPATH_CHECK(next.create_if_missing());
  TOWPATH_TRY(authority, read_file(next.authority_file()));
  TOWPATH_TRY(certificate, read_file(next.certificate_file()));
  TOWPATH_TRY(key, read_file(next.key_file()));
  TOWPATH_TRY(present, read_file(certificate_file()));
  if (trusted.find(authority) == std::string::npos) {
    TOWPATH_CHECK(replace_file(authority_file(), trusted + '\n' + authority));
    return rotation::trusts_both;
  }
  if (present != certificate) {
    TOWPATH_CHECK(replace_file(key_file(), key));
    TOWPATH_CHECK(replace_file(certificate_file(), certificate));
    return rotation::uses_new;
  }
  TOWPATH_CHECK(replace_file(authority_file(), authority));
  std::error_code problem;
  std::filesystem::remove_all(next.folder, problem);
  if (problem)
    return fail(errc::io, "cannot remove {}: {}", next.folder, problem.message());
  return rotation::done;
}

} // namespace towpath
