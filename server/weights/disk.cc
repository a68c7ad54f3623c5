#include "server/weights/disk.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <random>
#include <system_error>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "base/status_macros.h"

namespace gemvd {
namespace {

absl::StatusCode CodeOf(int error) {
  switch (error) {
    case ENOENT:
      return absl::StatusCode::kNotFound;
    case EEXIST:
      return absl::StatusCode::kAlreadyExists;
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return absl::StatusCode::kResourceExhausted;
    default:
      return absl::StatusCode::kUnavailable;
  }
}

absl::Status Failure(DiskCall call, const std::string& path, int error) {
  constexpr std::array kVerbs = {"create", "lock", "open", "examine",   "list",  "read",
                                 "write",  "sync", "link", "rename to", "remove"};
  static_assert(kVerbs.size() == static_cast<size_t>(DiskCall::kRemove) + 1);
  return {CodeOf(error), absl::StrFormat("cannot %s %s: %s", kVerbs[static_cast<size_t>(call)],
                                         path, std::generic_category().message(error))};
}

FileStamp StampOf(const struct stat& status) {
  return {.inode = status.st_ino,
          .size = static_cast<uint64_t>(status.st_size),
          // `rsync -a` sets a directory's time of modification back, but not its time of change.
          .modified =
              absl::TimeFromTimespec(S_ISDIR(status.st_mode) ? status.st_ctim : status.st_mtim)};
}

}  // namespace

template <typename SystemCall>
absl::StatusOr<int64_t> Disk::Call(DiskCall call, const std::string& path, SystemCall run) const {
  if (const int error = interceptor_ ? interceptor_(call, path) : 0; error != 0) {
    return Failure(call, path, error);
  }
  while (true) {
    if (const int64_t result = run(); result >= 0) return result;
    if (errno != EINTR) return Failure(call, path, errno);
  }
}

File::File(const Disk& disk, std::string path, int descriptor, bool temporary)
    : disk_(disk), path_(std::move(path)), descriptor_(descriptor), temporary_(temporary) {}

File::~File() {
  close(descriptor_);
  // It is already gone after a rename, and a sweep makes up for any other failure.
  if (temporary_) disk_.Remove(path_).IgnoreError();
}

absl::StatusOr<FileStamp> File::Stamp() const {
  struct stat status = {};
  RETURN_IF_ERROR(
      disk_.Call(DiskCall::kStat, path_, [&] { return fstat(descriptor_, &status); }).status());
  return StampOf(status);
}

bool File::IsRemoved() const {
  struct stat status = {};
  return fstat(descriptor_, &status) == 0 && status.st_nlink == 0;
}

absl::Status File::Read(uint64_t offset, MutableBytes out) const {
  while (!out.empty()) {
    const auto read_some = [&] { return pread(descriptor_, out.data(), out.size(), offset); };
    ASSIGN_OR_RETURN(const int64_t count, disk_.Call(DiskCall::kRead, path_, read_some));
    if (count == 0) return absl::DataLossError(absl::StrFormat("it has no byte %d", offset));
    out = out.subspan(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status File::Write(uint64_t offset, Bytes bytes) {
  while (!bytes.empty()) {
    const auto write_some = [&] { return pwrite(descriptor_, bytes.data(), bytes.size(), offset); };
    ASSIGN_OR_RETURN(const int64_t count, disk_.Call(DiskCall::kWrite, path_, write_some));
    bytes = bytes.subspan(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status File::Reserve(uint64_t size) {
  // Not posix_fallocate, which falls back on writing every block.
  const auto reserve = [&] {
    return fallocate(descriptor_, 0, 0, size) == 0 || errno == EOPNOTSUPP ? 0 : -1;
  };
  return disk_.Call(DiskCall::kWrite, path_, reserve).status();
}

void File::Touch() {
  const timespec now = absl::ToTimespec(absl::Now());
  const std::array times = {now, now};
  futimens(descriptor_, times.data());  // Where this is refused, the kernel's time has to do.
}

absl::Status File::Sync() {
  return disk_.Call(DiskCall::kSync, path_, [&] { return fsync(descriptor_); }).status();
}

absl::Status Disk::CreateDirectory(const std::string& path) const {
  if (absl::Status status = Stamp(path).status(); !absl::IsNotFound(status)) return status;
  const std::filesystem::path self = path;
  const std::string parent = self.has_parent_path() ? self.parent_path() : ".";
  if (parent != path) RETURN_IF_ERROR(CreateDirectory(parent));
  const auto create = [&] { return mkdir(path.c_str(), 0777) == 0 || errno == EEXIST ? 0 : -1; };
  RETURN_IF_ERROR(Call(DiskCall::kCreate, path, create).status());
  return SyncDirectory(parent);
}

absl::StatusOr<std::unique_ptr<File>> Disk::CreateTemporary(const std::string& directory) const {
  std::random_device random;
  const std::string path = absl::StrFormat("%s/%08x%08x%08x%s", directory, random(), random(),
                                           random(), kTemporarySuffix);
  const auto create = [&] {
    return open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  };
  ASSIGN_OR_RETURN(const int descriptor, Call(DiskCall::kCreate, path, create));
  auto file = std::make_unique<File>(*this, path, descriptor, /*temporary=*/true);
  RETURN_IF_ERROR(Call(DiskCall::kLock, path, [&] { return flock(descriptor, LOCK_EX); }).status());
  return file;
}

absl::StatusOr<std::unique_ptr<File>> Disk::Open(const std::string& path) const {
  // O_NONBLOCK means nothing to a file, and keeps a stray FIFO from hanging the caller.
  const auto open_it = [&] { return open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC); };
  ASSIGN_OR_RETURN(const int descriptor, Call(DiskCall::kOpen, path, open_it));
  return std::make_unique<File>(*this, path, descriptor, /*temporary=*/false);
}

absl::StatusOr<FileStamp> Disk::Stamp(const std::string& path) const {
  struct stat status = {};
  RETURN_IF_ERROR(
      Call(DiskCall::kStat, path, [&] { return stat(path.c_str(), &status); }).status());
  return StampOf(status);
}

absl::StatusOr<bool> Disk::Exists(const std::string& path) const {
  // Opening it makes NFS ask the server, where stat may answer from a cache.
  const absl::Status status = Open(path).status();
  if (absl::IsNotFound(status)) return false;
  RETURN_IF_ERROR(status);
  return true;
}

absl::StatusOr<bool> Disk::Holds(const std::string& path, const FileStamp& stamp) const {
  const absl::StatusOr<std::unique_ptr<File>> file = Open(path);  // As in Exists.
  const absl::StatusOr<FileStamp> current = file.ok() ? (*file)->Stamp() : file.status();
  if (absl::IsNotFound(current.status())) return false;
  RETURN_IF_ERROR(current.status());
  return *current == stamp;
}

absl::StatusOr<absl::Time> Disk::ChangeTime(const std::string& path) const {
  struct stat status = {};
  RETURN_IF_ERROR(
      Call(DiskCall::kStat, path, [&] { return stat(path.c_str(), &status); }).status());
  return absl::TimeFromTimespec(status.st_ctim);
}

absl::StatusOr<std::vector<std::string>> Disk::List(const std::string& directory) const {
  std::vector<std::string> names;
  const auto read_all = [&] {
    names.clear();
    DIR* const stream = opendir(directory.c_str());
    if (stream == nullptr) return -1;
    const absl::Cleanup close_stream = [stream] { closedir(stream); };
    while (true) {
      errno = 0;  // Only this tells the end from an error.
      const dirent* const entry = readdir(stream);
      if (entry == nullptr) return errno == 0 ? 0 : -1;
      names.emplace_back(entry->d_name);
    }
  };
  RETURN_IF_ERROR(Call(DiskCall::kList, directory, read_all).status());
  return names;
}

absl::Status Disk::SyncDirectory(const std::string& path) const {
  ASSIGN_OR_RETURN(const std::unique_ptr<File> directory, Open(path));
  return directory->Sync();
}

absl::Status Disk::Link(const std::string& from, const std::string& to) const {
  return Call(DiskCall::kLink, to, [&] { return link(from.c_str(), to.c_str()); }).status();
}

absl::Status Disk::Rename(const std::string& from, const std::string& to) const {
  return Call(DiskCall::kRename, to, [&] { return rename(from.c_str(), to.c_str()); }).status();
}

absl::Status Disk::Remove(const std::string& path) const {
  return Call(DiskCall::kRemove, path, [&] { return unlink(path.c_str()); }).status();
}

absl::StatusOr<bool> Disk::IsLocked(const std::string& path) const {
  ASSIGN_OR_RETURN(const std::unique_ptr<File> file, Open(path));
  const auto try_lock = [&] {
    if (flock(file->descriptor_, LOCK_SH | LOCK_NB) == 0) return 0;
    return errno == EWOULDBLOCK ? 1 : -1;
  };
  ASSIGN_OR_RETURN(const int64_t refused, Call(DiskCall::kLock, path, try_lock));
  return refused != 0;
}

absl::StatusOr<std::unique_ptr<File>> Disk::TryLockByte(const std::string& path,
                                                        uint32_t offset) const {
  const auto open_it = [&] { return open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666); };
  ASSIGN_OR_RETURN(const int descriptor, Call(DiskCall::kLock, path, open_it));
  auto file = std::make_unique<File>(*this, path, descriptor, /*temporary=*/false);
  const auto try_lock = [&] {
    // This kind of lock belongs to the descriptor, so it excludes our own threads too.
    struct flock byte = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
    if (fcntl(descriptor, F_OFD_SETLK, &byte) == 0) return 0;
    return errno == EAGAIN || errno == EACCES ? 1 : -1;
  };
  ASSIGN_OR_RETURN(const int64_t refused, Call(DiskCall::kLock, path, try_lock));
  if (refused != 0) file.reset();
  return file;
}

}  // namespace gemvd
