// The directory of weights, which any number of servers may share.
//
// Thread-safe. Every answer is a fresh look at the disk; it remembers only what files held, as
// those never change. Ids are valid. NOT_FOUND always means that the store is there and lacks the
// weight.
//
// Readers take no lock. Whoever changes what an existing id holds, or its file, holds the id's lock
// from the look that the change rests on until the new name is in place.

#ifndef GEMVD_SERVER_WEIGHTS_STORE_H_
#define GEMVD_SERVER_WEIGHTS_STORE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/mutex.h"
#include "server/weights/damaged_files.h"
#include "server/weights/disk.h"
#include "server/weights/file_names.h"
#include "server/weights/row_requests.h"
#include "server/weights/stored_weight.h"
#include "server/weights/update_log.h"
#include "server/weights/weight_file.h"

namespace gemvd {

class Store {
 public:
  // Covers the moment between creating a temporary and locking it, and skew between clocks.
  static constexpr absl::Duration kMinDebrisAge = absl::Minutes(1);
  // The same for an update that no chain reaches. A restore brings files back in any order.
  static constexpr absl::Duration kMinOrphanAge = absl::Hours(1);
  // A lock is held for one small write, so this much means that its holder is stuck.
  static constexpr absl::Duration kLockTimeout = absl::Seconds(10);

  struct Appended {
    Revision revision;
    uint64_t file_bytes = 0;
  };

  // Creates what is missing, and proves that files can be written, locked and linked.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const std::string& directory, Disk disk);

  absl::StatusOr<std::unique_ptr<StoredWeight>> Read(const std::string& id) const;

  // Validates the range. The first call for a weight's file checks all of that file.
  absl::StatusOr<StoredRows> ReadRows(const RowRange& range) const;

  // DATA_LOSS if the weight's file is known to be damaged. Now and then it reads that file again.
  absl::Status CheckKnownDamage(const Origin& origin) const;
  // Notes what a reading of that whole file gave.
  void NoteReading(const Origin& origin, const absl::Status& outcome) const;

  // FAILED_PRECONDITION unless `if_version` is empty or the id holds that version.
  absl::Status CheckHolds(const std::string& id, const std::string& if_version) const;

  // Nobody sees the file until it is given a name, and it vanishes with the writer until then. This
  // makes the store anew if that was removed, but never where it was moved or unmounted.
  absl::StatusOr<std::unique_ptr<WeightWriter>> Write(FileHeader header) const;

  // These four are atomic and durable. After a failure the id holds what it held before or, if only
  // the last sync failed, the whole change.

  // Names a finished file, unless the id is taken. The same content gives OK.
  absl::Status Create(const WeightWriter& writer, const WeightInfo& info) const;
  // Names a finished file in place of whatever the id holds, subject to CheckHolds.
  absl::Status Replace(const WeightWriter& writer, const std::string& id,
                       const std::string& if_version) const;
  // Names a finished file that has the content of `weight` and the key of its next update. ABORTED
  // if the id no longer has the file that `weight` was read from.
  absl::Status Swap(const StoredWeight& weight, const WeightWriter& writer) const;
  // Adds a valid update, whose `remove` rises, to a weight that takes updates and was read under
  // `lock`.
  absl::StatusOr<Appended> Append(const StoredWeight& weight, const UpdateFields& update,
                                  std::unique_ptr<File> lock) const;

  // Excludes all other changes to the id, by any server, while the File lives.
  absl::StatusOr<std::unique_ptr<File>> Lock(const std::string& id) const;

  // After OK or NOT_FOUND, the id's absence is durable.
  absl::Status Remove(const std::string& id) const;

  // The ids that start with `prefix` and sort after `after`, in order.
  absl::StatusOr<std::vector<std::string>> List(std::string_view prefix,
                                                std::string_view after = {}) const;

  // Changes when any weight is stored, updated or removed.
  absl::StatusOr<FileStamp> DirectoryStamp() const;

  // Whether the id certainly still has these files, and no further update. Far cheaper than Read.
  bool IsUnchanged(const Origin& origin) const;

  // Removes the id's updates that its chain no longer reaches, but for those with these keys.
  absl::Status Prune(const std::string& id, const std::set<std::string>& spared = {}) const;

  // Removes the temporaries and updates that dead servers and compactions left.
  absl::Status Sweep(absl::Time now) const;

 private:
  // What is known of a weight's file beyond its header.
  struct Known {
    std::shared_ptr<UpdateLog> log;
    // Of the file, when all of it was last checked.
    std::optional<FileStamp> verified;
  };
  using KeysById = std::map<std::string, std::set<std::string>>;

  Store(const std::string& directory, Disk disk);

  std::string StemOf(const std::string& id) const;
  std::string PathOf(const std::string& id) const;
  absl::Status Prepare() const;
  absl::Status Repair() const;
  absl::StatusOr<std::unique_ptr<File>> CreateTemporary() const;
  absl::Status SyncWeights() const;
  absl::Status ExplainAbsence(const absl::Status& status, const std::string& id) const;

  absl::StatusOr<std::unique_ptr<WeightReader>> OpenFile(const std::string& id) const;
  // These give ABORTED if a file went from under them.
  absl::StatusOr<std::unique_ptr<StoredWeight>> TryRead(const std::string& id) const;
  absl::StatusOr<StoredRows> TryReadRows(const RowRange& range) const;
  absl::Status TryCreate(const WeightWriter& writer, const WeightInfo& info) const;
  // ABORTED unless the id has this file.
  absl::Status CheckHasFile(const std::string& id, const FileStamp& stamp) const;

  Known Recall(const std::string& id) const;
  void Remember(const std::string& id, Known known) const;
  void Forget(const std::string& id) const;

  bool MayHaveUpdates(const std::string& id) const;
  absl::StatusOr<KeysById> ListUpdates() const;
  // `keys` must have been listed before this call.
  absl::Status RemoveUnreachable(const std::string& id, std::set<std::string> keys,
                                 absl::Time changed_by) const;
  absl::Status SweepTemporaries(absl::Time now) const;

  const Disk disk_;
  const std::string weights_directory_;
  const std::string temporary_directory_;
  const std::string lock_path_;

  mutable Mutex mutex_;
  mutable std::map<std::string, Known> known_ ABSL_GUARDED_BY(mutex_);
  // The weights' directory as it was last seen, which tells what has become of it.
  mutable std::shared_ptr<const File> last_directory_ ABSL_GUARDED_BY(mutex_);
  mutable DamagedFiles damaged_;
};

}  // namespace gemvd

#endif  // GEMVD_SERVER_WEIGHTS_STORE_H_
