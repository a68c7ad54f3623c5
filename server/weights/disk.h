// The system calls that the store makes, with one switch through which tests fail or delay them.
//
// A Disk is a thread-safe value, and must outlive its Files. Errors name the call and the path:
// NOT_FOUND, ALREADY_EXISTS, RESOURCE_EXHAUSTED for a full disk, and UNAVAILABLE for all else.

#ifndef GEMVD_SERVER_WEIGHTS_DISK_H_
#define GEMVD_SERVER_WEIGHTS_DISK_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "kernels/nvfp4/types.h"

namespace gemvd {

enum class DiskCall {
  kCreate,
  kLock,
  kOpen,
  kStat,
  kList,
  kRead,
  kWrite,
  kSync,
  kLink,
  kRename,
  kRemove
};

inline constexpr char kTemporarySuffix[] = ".partial";

// Differs once a name holds another file, or a directory other names.
struct FileStamp {
  uint64_t inode = 0;
  uint64_t size = 0;
  absl::Time modified;

  friend bool operator==(const FileStamp&, const FileStamp&) = default;
};

class Disk;

// An open file or directory. It stays the same one when its name is reused.
class File {
 public:
  File(const Disk& disk, std::string path, int descriptor, bool temporary);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::string& path() const { return path_; }
  absl::StatusOr<FileStamp> Stamp() const;
  // Whether it certainly has no name left. One that was moved or unmounted still has.
  bool IsRemoved() const;
  // DATA_LOSS if the file ends before `out` is full.
  absl::Status Read(uint64_t offset, MutableBytes out) const;
  absl::Status Write(uint64_t offset, Bytes bytes);
  // Claims space ahead of the writes, on file systems that can.
  absl::Status Reserve(uint64_t size);
  // Sets the time of modification in nanoseconds. The kernel's own is too coarse to tell apart two
  // files that had the same inode in quick succession.
  void Touch();
  absl::Status Sync();

 private:
  friend class Disk;

  const Disk& disk_;
  const std::string path_;
  const int descriptor_;
  const bool temporary_;
};

class Disk {
 public:
  // Runs before each call, and returns an errno with which to fail it, or 0.
  using Interceptor = std::function<int(DiskCall call, const std::string& path)>;

  Disk() = default;
  explicit Disk(Interceptor interceptor) : interceptor_(std::move(interceptor)) {}

  // Durably, with any missing parents.
  absl::Status CreateDirectory(const std::string& path) const;
  // A new file under a unique name, which is locked while the File lives and then removed.
  absl::StatusOr<std::unique_ptr<File>> CreateTemporary(const std::string& directory) const;
  // For reading.
  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) const;
  absl::StatusOr<FileStamp> Stamp(const std::string& path) const;
  absl::StatusOr<bool> Exists(const std::string& path) const;
  // Whether the name still has the file that had this stamp.
  absl::StatusOr<bool> Holds(const std::string& path, const FileStamp& stamp) const;
  // When the file got its name here, or later. Unlike the time of modification, no copy keeps it.
  absl::StatusOr<absl::Time> ChangeTime(const std::string& path) const;
  // The names in a directory, in no order, "." and ".." among them.
  absl::StatusOr<std::vector<std::string>> List(const std::string& directory) const;
  absl::Status SyncDirectory(const std::string& path) const;
  // Link fails if `to` exists, and Rename replaces it.
  absl::Status Link(const std::string& from, const std::string& to) const;
  absl::Status Rename(const std::string& from, const std::string& to) const;
  absl::Status Remove(const std::string& path) const;
  // Whether a live process, here or on another machine, holds this temporary.
  absl::StatusOr<bool> IsLocked(const std::string& path) const;
  // Locks one byte of a file, which it creates if need be, for as long as the File lives. Null if
  // that byte is locked already, by this process or any other.
  absl::StatusOr<std::unique_ptr<File>> TryLockByte(const std::string& path, uint32_t offset) const;

 private:
  friend class File;

  // Makes a system call that returns -1 and sets errno on failure, again if a signal interrupts it.
  template <typename SystemCall>
  absl::StatusOr<int64_t> Call(DiskCall call, const std::string& path, SystemCall run) const;

  Interceptor interceptor_;
};

}  // namespace gemvd

#endif  // GEMVD_SERVER_WEIGHTS_DISK_H_
