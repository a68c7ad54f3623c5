#include "server/weights/updater.h"

#include <algorithm>
#include <future>
#include <utility>
#include <vector>

#include "base/bytes_of.h"
#include "base/status_macros.h"
#include "server/telemetry/log.h"
#include "server/weights/file_frame.h"

namespace gemvd {
namespace {

absl::Status WriteBiasAndRemovals(std::span<const float> loaded_bias, bool has_bias,
                                  WeightWriter& writer) {
  std::vector<float> bias(loaded_bias.begin(), loaded_bias.end());
  std::vector<uint32_t> removed;
  for (size_t row = 0; row < bias.size(); ++row) {
    if (bias[row] != kRemovedRowBias) continue;
    removed.push_back(row);
    bias[row] = 0;
  }
  if (has_bias) RETURN_IF_ERROR(writer.AppendBias(BytesOf(bias)));
  return writer.WriteRemoved(removed);
}

// The keys of the newest updates, as many as cost `load_cost` at most.
std::set<std::string> NewestUpdates(const StoredWeight& weight, uint64_t load_cost) {
  std::set<std::string> keys;
  std::vector<const UpdateSummary*> updates = weight.updates();
  for (; !updates.empty() && LoadCostOf(updates.back()->file.stamp.size) <= load_cost;
       updates.pop_back()) {
    load_cost -= LoadCostOf(updates.back()->file.stamp.size);
    keys.insert(updates.back()->file.key);
  }
  return keys;
}

}  // namespace

uint64_t CompactionThreshold(uint64_t file_bytes) {
  return std::min<uint64_t>(file_bytes / 4, 1 << 30);
}

absl::StatusOr<WeightInfo> Updater::Update(const UpdateFields& update) {
  ASSIGN_OR_RETURN(WeightInfo info, Commit(update));
  info.resident = loader_.RefreshIfLoaded(info.id);
  return info;
}

absl::StatusOr<WeightInfo> Updater::Commit(const UpdateFields& update) {
  // Another pass means that the weight had format 1.
  while (true) {
    ASSIGN_OR_RETURN(std::unique_ptr<File> lock, store_.Lock(update.id));
    ASSIGN_OR_RETURN(const std::unique_ptr<StoredWeight> weight, store_.Read(update.id));
    RETURN_IF_ERROR(ValidateUpdate(update, weight->info()));
    if (update.empty()) return weight->info();

    WeightInfo at_most = weight->info();
    at_most.shape.m += update.appended(at_most.shape);
    at_most.removed_rows += update.remove.size();
    RETURN_IF_ERROR(residents_.CheckFits(at_most));
    if (weight->takes_updates()) return Append(*weight, update, std::move(lock));

    lock.reset();
    RETURN_IF_ERROR(ConvertToFormat2(update.id));
  }
}

absl::StatusOr<WeightInfo> Updater::Append(const StoredWeight& weight, const UpdateFields& update,
                                           std::unique_ptr<File> lock) {
  // The version must not depend on how the same removals were listed.
  std::vector<uint32_t> remove(update.remove.begin(), update.remove.end());
  std::ranges::sort(remove);
  remove.erase(std::ranges::unique(remove).begin(), remove.end());
  UpdateFields canonical = update;
  canonical.remove = remove;
  ASSIGN_OR_RETURN(const Store::Appended appended,
                   store_.Append(weight, canonical, std::move(lock)));

  // Only the update that crosses a multiple of the threshold asks. So one server compacts at a
  // time, and one that fails, as on a full disk, is not tried again at every update.
  const uint64_t threshold = CompactionThreshold(weight.origin().stamp.size);
  const uint64_t cost = weight.load_cost_of_updates();
  if (cost / threshold != (cost + LoadCostOf(appended.file_bytes)) / threshold) {
    ScheduleCompaction(update.id);
  }

  WeightInfo info = weight.info();
  info.version = appended.revision.version;
  info.shape.m = appended.revision.m;
  info.removed_rows = appended.revision.removed_rows;
  return info;
}

// A release that knows only format 1 would serve such a file without its updates. Stored files
// never change, so the one way to stop it is to put another in its place.
absl::Status Updater::ConvertToFormat2(const std::string& id) {
  const MutexLock lock(conversion_mutex_);
  ASSIGN_OR_RETURN(const std::unique_ptr<StoredWeight> weight, store_.Read(id));
  if (weight->takes_updates() || weight->info().shape.l != 1) return absl::OkStatus();
  const absl::Status status = Rewrite(*weight);
  return absl::IsAborted(status) ? absl::OkStatus() : status;
}

void Updater::ScheduleCompaction(const std::string& id) {
  const MutexLock lock(mutex_);
  if (!queued_.insert(id).second) return;
  compactor_.Post([this, id] {
    {
      const MutexLock dequeue_lock(mutex_);
      queued_.erase(id);
    }
    const absl::Status status = CompactIfDue(id);
    if (status.ok() || absl::IsNotFound(status) || !loader_.status().ok()) return;
    Log(Severity::kWarning, "cannot compact a weight", {{"weight_id", id}, {"error", status}});
  });
}

absl::Status Updater::CompactIfDue(const std::string& id) {
  RETURN_IF_ERROR(loader_.status());
  ASSIGN_OR_RETURN(const std::unique_ptr<StoredWeight> weight, store_.Read(id));
  const uint64_t threshold = CompactionThreshold(weight->origin().stamp.size);
  if (weight->load_cost_of_updates() < threshold) return absl::OkStatus();

  absl::Status status = Rewrite(*weight);
  if (!status.ok() && !absl::IsAborted(status)) return status;
  // The updates that came meanwhile may already be enough for another.
  ScheduleCompaction(id);
  if (!status.ok()) return absl::OkStatus();
  // The newest of the folded updates stay, for replicas that have yet to apply them.
  return store_.Prune(id, NewestUpdates(*weight, threshold));
}

absl::Status Updater::Rewrite(StoredWeight& weight) {
  // An update's sync can wait for all the data that the file system holds back, so leave it little.
  constexpr uint64_t kChunksPerFlush = 4;

  const WeightInfo& info = weight.info();
  ASSIGN_OR_RETURN(RowStream rows, weight.OpenRows());
  ASSIGN_OR_RETURN(
      const std::unique_ptr<WeightWriter> writer,
      store_.Write({.id = info.id,
                    .shape = info.shape,
                    .tensor_scales = info.tensor_scales,
                    .next_update = weight.takes_updates() ? weight.origin().revision.next_update
                                                          : NewUpdateKey(),
                    .has_bias = info.has_bias,
                    .metadata = info.metadata,
                    .removed_rows = info.removed_rows,
                    .version = info.version}));
  std::vector<uint8_t> codes;
  std::vector<uint8_t> scales;
  for (uint64_t rows_left = info.shape.m, chunks = 1; rows_left > 0; ++chunks) {
    RETURN_IF_ERROR(loader_.status());
    const uint64_t count = std::min(rows_left, RowsPerChunk(info.shape));
    codes.resize(count * info.shape.row_code_bytes());
    scales.resize(count * info.shape.row_scale_bytes());
    RETURN_IF_ERROR(rows.Read(codes, scales));
    RETURN_IF_ERROR(writer->AppendCodes(codes));
    RETURN_IF_ERROR(writer->AppendScales(scales));
    if (chunks % kChunksPerFlush == 0) RETURN_IF_ERROR(writer->Flush());
    rows_left -= count;
  }
  RETURN_IF_ERROR(WriteBiasAndRemovals(rows.bias(), info.has_bias, *writer));
  RETURN_IF_ERROR(writer->Finish().status());
  return store_.Swap(weight, *writer);
}

void Updater::AwaitCompactions() {
  for (bool idle = false; !idle;) {
    const auto answer = std::make_shared<std::promise<bool>>();
    std::future<bool> is_idle = answer->get_future();
    compactor_.Post([this, answer] {
      const MutexLock lock(mutex_);
      answer->set_value(queued_.empty());
    });
    idle = is_idle.get();
  }
}

}  // namespace gemvd
