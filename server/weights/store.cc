#include "server/weights/store.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include <absl/memory/memory.h>
#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "base/bytes_of.h"
#include "base/status_macros.h"
#include "server/telemetry/log.h"
#include "server/weights/file_frame.h"

namespace gemvd {
namespace {

// For paths that must exist: a lost mount is not a deleted weight.
absl::Status Required(const absl::Status& status) {
  return absl::IsNotFound(status) ? absl::UnavailableError(status.message()) : status;
}

template <typename T>
absl::StatusOr<T> Required(absl::StatusOr<T> result) {
  if (!result.ok()) return Required(result.status());
  return result;
}

absl::Status StatusOf(const absl::Status& status) { return status; }
absl::Status StatusOf(const auto& result) { return result.status(); }

// Repeats an attempt that another server's change cut short. Each repeat takes a whole new file for
// the id within the last attempt, but a name that exists and never opens, such as a dangling
// symbolic link, must not keep us here.
template <typename Attempt>
auto WhileAborted(const std::string& id, Attempt attempt) -> decltype(attempt()) {
  constexpr int kPasses = 16;
  for (int pass = 1;; ++pass) {
    auto result = attempt();
    if (!absl::IsAborted(StatusOf(result))) return result;
    if (pass == kPasses) {
      return absl::UnavailableError(absl::StrFormat("the files of weight \"%s\" keep changing: %s",
                                                    id, StatusOf(result).message()));
    }
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const std::string& directory, Disk disk) {
  if (directory.empty()) return absl::InvalidArgumentError("the store's path is empty");
  auto store = absl::WrapUnique(new Store(directory, std::move(disk)));
  // A full disk must not keep a server from serving, or from deleting weights to make room.
  if (const absl::Status status = store->Prepare();
      !status.ok() && !(absl::IsResourceExhausted(status) && store->DirectoryStamp().ok())) {
    return absl::FailedPreconditionError(
        absl::StrFormat("the store %s is unusable: %s", directory, status.message()));
  }
  return store;
}

Store::Store(const std::string& directory, Disk disk)
    : disk_(std::move(disk)),
      weights_directory_(directory + "/weights"),
      temporary_directory_(directory + "/tmp"),
      lock_path_(directory + "/lock") {}

absl::Status Store::Prepare() const {
  RETURN_IF_ERROR(disk_.CreateDirectory(temporary_directory_));
  RETURN_IF_ERROR(disk_.CreateDirectory(weights_directory_));
  RETURN_IF_ERROR(disk_.TryLockByte(lock_path_, 0).status());
  ASSIGN_OR_RETURN(const auto probe, disk_.CreateTemporary(temporary_directory_));
  const std::string link = weights_directory_ + probe->path().substr(temporary_directory_.size());
  RETURN_IF_ERROR(disk_.Link(probe->path(), link));
  RETURN_IF_ERROR(disk_.Remove(link));
  return DirectoryStamp().status();
}

absl::Status Store::Repair() const {
  absl::Status status = DirectoryStamp().status();
  if (status.ok()) return disk_.CreateDirectory(temporary_directory_);
  MutexLock lock(mutex_);
  const std::shared_ptr<const File> directory = last_directory_;
  lock.Release();
  if (directory == nullptr || !directory->IsRemoved()) return status;
  Log(Severity::kError, "the store was removed; making an empty one",
      {{"path", weights_directory_}});
  return Prepare();
}

absl::StatusOr<std::unique_ptr<File>> Store::CreateTemporary() const {
  RETURN_IF_ERROR(Required(Repair()));
  return Required(disk_.CreateTemporary(temporary_directory_));
}

std::string Store::StemOf(const std::string& id) const {
  return weights_directory_ + "/" + FileStemOf(id);
}

absl::Status Store::SyncWeights() const {
  return Required(disk_.SyncDirectory(weights_directory_));
}

std::string Store::PathOf(const std::string& id) const {
  return weights_directory_ + "/" + FileNameOf(id);
}

absl::Status Store::ExplainAbsence(const absl::Status& status, const std::string& id) const {
  if (!absl::IsNotFound(status)) return status;
  RETURN_IF_ERROR(DirectoryStamp().status());
  return absl::NotFoundError(absl::StrFormat("there is no weight \"%s\"", id));
}

Store::Known Store::Recall(const std::string& id) const {
  const MutexLock lock(mutex_);
  const auto found = known_.find(id);
  return found == known_.end() ? Known() : found->second;
}

void Store::Remember(const std::string& id, Known known) const {
  // To forget costs only a second reading, so any entry will do as the one to go.
  constexpr size_t kMaxKnown = 4096;
  const MutexLock lock(mutex_);
  if (known_.size() == kMaxKnown && !known_.contains(id)) known_.erase(known_.begin());
  std::swap(known_[id], known);  // A long log is then freed outside the lock.
}

void Store::Forget(const std::string& id) const {
  damaged_.Forget(id);
  decltype(known_)::node_type forgotten;  // Freed outside the lock.
  const MutexLock lock(mutex_);
  forgotten = known_.extract(id);
}

absl::StatusOr<std::unique_ptr<WeightReader>> Store::OpenFile(const std::string& id) const {
  absl::StatusOr<std::unique_ptr<File>> file = disk_.Open(PathOf(id));
  if (file.ok()) return WeightReader::Open(*std::move(file), id);
  if (absl::IsNotFound(file.status())) Forget(id);
  return ExplainAbsence(file.status(), id);
}

absl::Status Store::CheckHasFile(const std::string& id, const FileStamp& stamp) const {
  ASSIGN_OR_RETURN(const bool holds, disk_.Holds(PathOf(id), stamp));
  if (holds) return absl::OkStatus();
  return absl::AbortedError("its file was replaced or deleted");
}

absl::StatusOr<std::unique_ptr<StoredWeight>> Store::Read(const std::string& id) const {
  return WhileAborted(id, [&] { return TryRead(id); });
}

absl::StatusOr<std::unique_ptr<StoredWeight>> Store::TryRead(const std::string& id) const {
  ASSIGN_OR_RETURN(std::unique_ptr<WeightReader> file, OpenFile(id));
  const FileHeader& header = file->header();
  const UpdateFiles files(disk_, StemOf(id), header);
  const Revision base = {.version = file->info().version,
                         .next_update = header.next_update,
                         .m = header.shape.m,
                         .removed_rows = header.removed_rows};
  if (base.next_update.empty() || header.shape.l != 1) {
    return std::make_unique<StoredWeight>(std::move(file), files, nullptr, UpdateLog::End{base});
  }

  std::shared_ptr<UpdateLog> log = Recall(id).log;
  if (log == nullptr || log->base() != base) {
    log = std::make_shared<UpdateLog>(files, base);
    Remember(id, {.log = log});
  }
  absl::StatusOr<UpdateLog::End> end = log->Follow();
  if (absl::IsAborted(end.status())) Forget(id);
  RETURN_IF_ERROR(end.status());
  // Updates are removed only once their weight's file has gone. If it is still there, the chain
  // ended because there are no more.
  RETURN_IF_ERROR(CheckHasFile(id, file->stamp()));
  return std::make_unique<StoredWeight>(std::move(file), files, std::move(log), *std::move(end));
}

absl::StatusOr<StoredRows> Store::ReadRows(const RowRange& range) const {
  return WhileAborted(range.id, [&] { return TryReadRows(range); });
}

absl::StatusOr<StoredRows> Store::TryReadRows(const RowRange& range) const {
  ASSIGN_OR_RETURN(const std::unique_ptr<StoredWeight> weight, TryRead(range.id));
  RETURN_IF_ERROR(ValidateRowRange(range, weight->info()));
  // First, while the updates are most surely still there.
  ASSIGN_OR_RETURN(StoredRows rows, weight->ReadRange(range));
  if (const FileStamp& stamp = weight->origin().stamp; Recall(range.id).verified != stamp) {
    RETURN_IF_ERROR(CheckKnownDamage(weight->origin()));
    const absl::Status verified = weight->file().Verify();
    NoteReading(weight->origin(), verified);
    RETURN_IF_ERROR(verified);
    Remember(range.id, {.log = Recall(range.id).log, .verified = stamp});
  }
  return rows;
}

absl::Status Store::CheckKnownDamage(const Origin& origin) const {
  return damaged_.Check(origin.id, origin.stamp, Clock::now(), [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const std::unique_ptr<WeightReader> file, OpenFile(origin.id));
    return file->Verify();
  });
}

void Store::NoteReading(const Origin& origin, const absl::Status& outcome) const {
  damaged_.Note(origin.id, origin.stamp, outcome, Clock::now());
}

absl::Status Store::CheckHolds(const std::string& id, const std::string& if_version) const {
  if (if_version.empty()) return absl::OkStatus();
  const absl::StatusOr<std::unique_ptr<StoredWeight>> weight = Read(id);
  if (absl::IsNotFound(weight.status())) {
    return absl::FailedPreconditionError(
        absl::StrFormat("if_version is set, but %s", weight.status().message()));
  }
  RETURN_IF_ERROR(weight.status());
  return CheckVersion("if_version", if_version, (*weight)->info());
}

absl::StatusOr<std::unique_ptr<WeightWriter>> Store::Write(FileHeader header) const {
  ASSIGN_OR_RETURN(auto file, CreateTemporary());
  return WeightWriter::Create(std::move(file), std::move(header));
}

absl::StatusOr<std::unique_ptr<File>> Store::Lock(const std::string& id) const {
  // A wait in the kernel could not be given a time limit.
  constexpr absl::Duration kPause = absl::Microseconds(200);
  uint32_t offset = 0;
  std::memcpy(&offset, ChecksumOf(BytesOf(id)).data(), sizeof(offset));
  const absl::Time start = absl::Now();
  for (absl::Duration waited; waited < kLockTimeout; waited = absl::Now() - start) {
    ASSIGN_OR_RETURN(std::unique_ptr<File> lock, Required(disk_.TryLockByte(lock_path_, offset)));
    if (lock != nullptr) return lock;
    absl::SleepFor(kPause + waited / 64);
  }
  return absl::UnavailableError(
      absl::StrFormat("other changes to weight \"%s\" have held its lock for %s; try again", id,
                      absl::FormatDuration(kLockTimeout)));
}

absl::Status Store::Create(const WeightWriter& writer, const WeightInfo& info) const {
  RETURN_IF_ERROR(WhileAborted(info.id, [&] { return TryCreate(writer, info); }));
  // Even if the same content was there: whoever put it there may not have lived to sync.
  return SyncWeights();
}

absl::Status Store::TryCreate(const WeightWriter& writer, const WeightInfo& info) const {
  const absl::Status linked = disk_.Link(writer.path(), PathOf(info.id));
  if (!absl::IsAlreadyExists(linked)) return Required(linked);

  const absl::StatusOr<std::unique_ptr<StoredWeight>> existing = TryRead(info.id);
  if (absl::IsNotFound(existing.status())) return absl::AbortedError(linked.message());
  RETURN_IF_ERROR(existing.status());
  if (const std::string& version = (*existing)->info().version; version != info.version) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "weight \"%s\" holds other content (version %s, not %s); set replace to overwrite it",
        info.id, version, info.version));
  }
  // OK promises that the weight is safe, and the header alone does not show that.
  return (*existing)->Verify();
}

absl::Status Store::Replace(const WeightWriter& writer, const std::string& id,
                            const std::string& if_version) const {
  ASSIGN_OR_RETURN(std::unique_ptr<File> lock, Lock(id));
  RETURN_IF_ERROR(CheckHolds(id, if_version));
  const bool leaves_updates = MayHaveUpdates(id);
  RETURN_IF_ERROR(Required(disk_.Rename(writer.path(), PathOf(id))));
  lock.reset();
  RETURN_IF_ERROR(SyncWeights());
  Forget(id);
  if (leaves_updates) Prune(id).IgnoreError();  // A sweep makes up for a failure.
  return absl::OkStatus();
}

absl::Status Store::Swap(const StoredWeight& weight, const WeightWriter& writer) const {
  const Origin& origin = weight.origin();
  ASSIGN_OR_RETURN(std::unique_ptr<File> lock, Lock(origin.id));
  RETURN_IF_ERROR(CheckHasFile(origin.id, origin.stamp));
  RETURN_IF_ERROR(Required(disk_.Rename(writer.path(), PathOf(origin.id))));
  lock.reset();
  return SyncWeights();
}

absl::StatusOr<Store::Appended> Store::Append(const StoredWeight& weight,
                                              const UpdateFields& update,
                                              std::unique_ptr<File> lock) const {
  const UpdateFiles& files = weight.update_files();
  const Revision& before = weight.origin().revision;
  ASSIGN_OR_RETURN(const uint32_t removed_rows, weight.CountRemovedAfter(update));
  ASSIGN_OR_RETURN(const auto file, CreateTemporary());
  ASSIGN_OR_RETURN(Revision after, files.Write(*file, before, update, removed_rows));
  ASSIGN_OR_RETURN(const FileStamp stamp, file->Stamp());
  // A link never overwrites, so no update is lost even where a file system's locks do nothing.
  if (const absl::Status linked = disk_.Link(file->path(), files.PathOf(before.next_update));
      !linked.ok()) {
    return absl::IsAlreadyExists(linked) ? absl::UnavailableError(linked.message())
                                         : Required(linked);
  }
  // The next update need not wait for this sync, as its own covers both names.
  lock.reset();
  RETURN_IF_ERROR(SyncWeights());
  return Appended{.revision = std::move(after), .file_bytes = stamp.size};
}

absl::Status Store::Remove(const std::string& id) const {
  absl::StatusOr<std::unique_ptr<File>> lock = Lock(id);
  // On a disk too full to create the lock's file, nobody holds it, and deleting is the way out.
  if (!absl::IsResourceExhausted(lock.status())) RETURN_IF_ERROR(lock.status());
  const bool leaves_updates = MayHaveUpdates(id);
  absl::Status removed = ExplainAbsence(disk_.Remove(PathOf(id)), id);
  lock = nullptr;
  if (!removed.ok() && !absl::IsNotFound(removed)) return removed;
  // Even if it was gone: this may be the retry of a removal that was never synced.
  RETURN_IF_ERROR(SyncWeights());
  Forget(id);
  if (leaves_updates) Prune(id).IgnoreError();  // A sweep makes up for a failure.
  return removed;
}

absl::StatusOr<std::vector<std::string>> Store::List(std::string_view prefix,
                                                     std::string_view after) const {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, Required(disk_.List(weights_directory_)));
  std::vector<std::string> ids;
  for (const std::string& name : names) {
    std::optional<std::string> id = IdOfFileName(name);
    if (id && id->starts_with(prefix) && *id > after) ids.push_back(*std::move(id));
  }
  // A scan may meet a name twice if it is replaced meanwhile.
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  return ids;
}

absl::StatusOr<FileStamp> Store::DirectoryStamp() const {
  // Opening it makes NFS ask the server, where stat may answer from a cache.
  ASSIGN_OR_RETURN(std::shared_ptr<const File> directory, Required(disk_.Open(weights_directory_)));
  absl::StatusOr<FileStamp> stamp = directory->Stamp();
  // The older one is closed after the lock is released.
  const MutexLock lock(mutex_);
  last_directory_.swap(directory);
  return stamp;
}

bool Store::IsUnchanged(const Origin& origin) const {
  // In this order, as a compaction puts its file in place before it removes any update.
  if (const std::string& key = origin.revision.next_update;
      !key.empty() && disk_.Exists(UpdatePath(StemOf(origin.id), key)).value_or(true)) {
    return false;
  }
  // A restore can take updates away, and leave the weight's file alone.
  if (const auto& [key, stamp] = origin.last_update;
      !key.empty() && !disk_.Holds(UpdatePath(StemOf(origin.id), key), stamp).value_or(false)) {
    return false;
  }
  const absl::StatusOr<FileStamp> current = disk_.Stamp(PathOf(origin.id));
  return current.ok() && *current == origin.stamp;
}

// It spares the weights of format 1 a listing of the directory.
bool Store::MayHaveUpdates(const std::string& id) const {
  const absl::StatusOr<std::unique_ptr<WeightReader>> file = OpenFile(id);
  return file.ok() ? !(*file)->header().next_update.empty() : !absl::IsNotFound(file.status());
}

absl::StatusOr<Store::KeysById> Store::ListUpdates() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, disk_.List(weights_directory_));
  KeysById updates;
  for (const std::string& name : names) {
    if (auto update = ParseUpdateName(name)) updates[update->id].insert(std::move(update->key));
  }
  return updates;
}

// An update joins its chain as it gets its name. So if a later look does not reach it, none will.
absl::Status Store::RemoveUnreachable(const std::string& id, std::set<std::string> keys,
                                      absl::Time changed_by) const {
  if (keys.empty()) return absl::OkStatus();
  if (const absl::StatusOr<std::unique_ptr<StoredWeight>> weight = Read(id); weight.ok()) {
    for (const UpdateSummary* update : (*weight)->updates()) keys.erase(update->file.key);
  } else if (!absl::IsNotFound(weight.status())) {
    // A damaged weight may yet be mended, and a newer release's is not ours to judge.
    return absl::IsUnavailable(weight.status()) ? weight.status() : absl::OkStatus();
  }
  if (keys.empty()) return absl::OkStatus();
  // A crash must not bring back a file whose updates are gone.
  RETURN_IF_ERROR(SyncWeights());
  for (const std::string& key : keys) {
    const std::string path = UpdatePath(StemOf(id), key);
    const absl::StatusOr<absl::Time> changed = disk_.ChangeTime(path);
    if (changed.ok() && *changed > changed_by) continue;
    // Another server may get there first.
    const absl::Status status = changed.ok() ? disk_.Remove(path) : changed.status();
    if (!absl::IsNotFound(status)) RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

absl::Status Store::Prune(const std::string& id, const std::set<std::string>& spared) const {
  ASSIGN_OR_RETURN(KeysById updates, ListUpdates());
  std::set<std::string>& keys = updates[id];
  for (const std::string& key : spared) keys.erase(key);
  return RemoveUnreachable(id, std::move(keys), absl::InfiniteFuture());
}

absl::Status Store::Sweep(absl::Time now) const {
  absl::Status first_failure = SweepTemporaries(now);
  ASSIGN_OR_RETURN(KeysById updates, ListUpdates());
  for (auto& [id, keys] : updates) {
    first_failure.Update(RemoveUnreachable(id, std::move(keys), now - kMinOrphanAge));
  }
  return first_failure;
}

absl::Status Store::SweepTemporaries(absl::Time now) const {
  const auto remove_if_dead = [&](const std::string& path) -> absl::Status {
    ASSIGN_OR_RETURN(const FileStamp stamp, disk_.Stamp(path));
    if (now - stamp.modified < kMinDebrisAge) return absl::OkStatus();
    ASSIGN_OR_RETURN(const bool locked, disk_.IsLocked(path));
    return locked ? absl::OkStatus() : disk_.Remove(path);
  };
  const absl::StatusOr<std::vector<std::string>> names = disk_.List(temporary_directory_);
  // The next upload makes the directory again.
  if (absl::IsNotFound(names.status())) return absl::OkStatus();
  RETURN_IF_ERROR(names.status());
  absl::Status first_failure;
  for (const std::string& name : *names) {
    if (!name.ends_with(kTemporarySuffix)) continue;
    // Its owner, or another server's sweep, may get there first.
    const absl::Status status = remove_if_dead(temporary_directory_ + "/" + name);
    if (!absl::IsNotFound(status)) first_failure.Update(status);
  }
  return first_failure;
}

}  // namespace gemvd
