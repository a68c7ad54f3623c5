#include "server/weights/stored_weight.h"

#include <algorithm>
#include <deque>
#include <iterator>
#include <utility>

#include "base/bytes_of.h"
#include "base/status_macros.h"

namespace gemvd {
namespace {

// The codes and scales of consecutive rows, which are numbered through all L matrices.
class RowBlock {
 public:
  RowBlock(const Shape& shape, uint64_t first_row, MutableBytes codes, MutableBytes scales)
      : code_bytes_(shape.row_code_bytes()),
        scale_bytes_(shape.row_scale_bytes()),
        first_row_(first_row),
        codes_(codes),
        scales_(scales) {}

  uint64_t end_row() const { return first_row_ + codes_.size() / code_bytes_; }

  MutableBytes CodesBelow(uint64_t row) const { return codes_.first(RowsBelow(row) * code_bytes_); }
  MutableBytes ScalesBelow(uint64_t row) const {
    return scales_.first(RowsBelow(row) * scale_bytes_);
  }
  uint64_t RowsBelow(uint64_t row) const {
    return std::clamp(row, first_row_, end_row()) - first_row_;
  }

  // Copies in those of the written rows that belong here.
  void Overwrite(const RowChanges& changes) const {
    const std::vector<uint32_t>& rows = changes.rows;
    for (size_t i = std::ranges::lower_bound(rows, first_row_) - rows.begin();
         i < rows.size() && rows[i] < end_row(); ++i) {
      CopyBytes({&changes.codes[i * code_bytes_], code_bytes_}, CodesOf(rows[i]));
      CopyBytes({&changes.scales[i * scale_bytes_], scale_bytes_}, ScalesOf(rows[i]));
    }
  }

  void Clear(uint64_t row) const {
    std::fill_n(CodesOf(row), code_bytes_, 0);
    std::fill_n(ScalesOf(row), scale_bytes_, 0);
  }

 private:
  uint8_t* CodesOf(uint64_t row) const { return &codes_[(row - first_row_) * code_bytes_]; }
  uint8_t* ScalesOf(uint64_t row) const { return &scales_[(row - first_row_) * scale_bytes_]; }

  const uint64_t code_bytes_;
  const uint64_t scale_bytes_;
  const uint64_t first_row_;
  const MutableBytes codes_;
  const MutableBytes scales_;
};

// The rows that are removed after `changes`, given those before. Both rise.
std::vector<uint32_t> RemovedAfter(std::span<const uint32_t> before, const RowChanges& changes) {
  std::vector<uint32_t> not_restored;
  std::ranges::set_difference(before, changes.rows, std::back_inserter(not_restored));
  std::vector<uint32_t> removed;
  std::ranges::set_union(not_restored, changes.remove, std::back_inserter(removed));
  return removed;
}

// A back end must be given every new row, so one that was appended and then removed is written, as
// zeros with the bias of a removed row.
void WriteRemovedNewRows(const Shape& old_shape, RowChanges& changes) {
  const auto first_new = std::ranges::lower_bound(changes.remove, old_shape.m);
  if (first_new == changes.remove.end()) return;
  changes.bias.resize(changes.rows.size());
  changes.rows.insert(changes.rows.end(), first_new, changes.remove.end());
  changes.remove.erase(first_new, changes.remove.end());
  changes.bias.resize(changes.rows.size(), kRemovedRowBias);
  changes.codes.resize(changes.rows.size() * old_shape.row_code_bytes());
  changes.scales.resize(changes.rows.size() * old_shape.row_scale_bytes());
}

}  // namespace

absl::Status RowStream::Read(MutableBytes codes, MutableBytes scales) {
  const Shape& in_file = file_.header().shape;
  const RowBlock block(in_file, next_row_, codes, scales);
  if (next_row_ < in_file.rows()) {
    RETURN_IF_ERROR(
        file_.ReadRows(block.CodesBelow(in_file.rows()), block.ScalesBelow(in_file.rows())));
  }
  block.Overwrite(changes_);
  const uint64_t end_row = block.end_row();
  for (uint64_t row = next_row_; !bias_.empty() && row < end_row; ++row) {
    if (bias_[row] == kRemovedRowBias) block.Clear(row);
  }
  next_row_ = end_row;
  return absl::OkStatus();
}

StoredWeight::StoredWeight(std::unique_ptr<WeightReader> file, UpdateFiles files,
                           std::shared_ptr<UpdateLog> log, UpdateLog::End end)
    : file_(std::move(file)),
      files_(std::move(files)),
      log_(std::move(log)),
      end_(std::move(end)),
      origin_{.id = file_->info().id,
              .stamp = file_->stamp(),
              .revision = end_.revision,
              .last_update = end_.last_update},
      info_(file_->info()) {
  info_.version = end_.revision.version;
  info_.shape.m = end_.revision.m;
  info_.removed_rows = end_.revision.removed_rows;
}

std::vector<const UpdateSummary*> StoredWeight::updates() const {
  return log_ ? log_->First(end_.updates) : std::vector<const UpdateSummary*>();
}

absl::StatusOr<uint32_t> StoredWeight::CountRemovedAfter(const UpdateFields& update) const {
  return log_->CountRemovedAfter(update, *file_);
}

absl::StatusOr<RowChanges> StoredWeight::MergeUpdates(uint32_t first_row, uint32_t end_row) const {
  absl::StatusOr<RowChanges> changes = files_.Merge(updates(), first_row, end_row);
  if (!absl::IsNotFound(changes.status())) return changes;
  log_->NoteMissingFile();
  return absl::AbortedError(changes.status().message());
}

absl::StatusOr<RowStream> StoredWeight::OpenRows() {
  RowStream stream(*file_);
  ASSIGN_OR_RETURN(stream.changes_, MergeUpdates(0, info_.shape.m));
  ASSIGN_OR_RETURN(stream.bias_, file_->ReadBias());
  ASSIGN_OR_RETURN(const std::vector<uint32_t> removed_in_file, file_->ReadRemoved());
  const RowChanges& changes = stream.changes_;
  const std::vector<uint32_t> removed = RemovedAfter(removed_in_file, changes);
  if (info_.has_bias || !removed.empty()) stream.bias_.resize(info_.shape.rows());
  for (size_t i = 0; i < changes.bias.size(); ++i) stream.bias_[changes.rows[i]] = changes.bias[i];
  for (const uint32_t row : removed) stream.bias_[row] = kRemovedRowBias;
  return stream;
}

absl::Status StoredWeight::Verify() {
  RETURN_IF_ERROR(MergeUpdates(0, info_.shape.m).status());
  return file_->Verify();
}

absl::StatusOr<StoredRows> StoredWeight::ReadRange(const RowRange& range) const {
  const Shape& in_file = file_->header().shape;
  const uint32_t end_row = range.first_row + range.count;
  StoredRows out = {.codes = std::vector<uint8_t>(range.count * in_file.row_code_bytes()),
                    .scales = std::vector<uint8_t>(range.count * in_file.row_scale_bytes()),
                    .bias = std::vector<float>(info_.has_bias ? range.count : 0),
                    .tensor_scale = info_.tensor_scales[range.matrix],
                    .version = info_.version};
  const RowBlock block(in_file, range.first_row, out.codes, out.scales);
  const size_t bias_bytes = info_.has_bias ? block.RowsBelow(in_file.m) * sizeof(float) : 0;
  RETURN_IF_ERROR(file_->ReadUnchecked(uint64_t{range.matrix} * in_file.m + range.first_row,
                                       block.CodesBelow(in_file.m), block.ScalesBelow(in_file.m),
                                       MutableBytesOf(out.bias).first(bias_bytes)));

  ASSIGN_OR_RETURN(const RowChanges changes, MergeUpdates(range.first_row, end_row));
  block.Overwrite(changes);
  for (size_t i = 0; i < changes.bias.size(); ++i) {
    out.bias[changes.rows[i] - range.first_row] = changes.bias[i];
  }

  ASSIGN_OR_RETURN(const std::vector<uint32_t> removed, file_->ReadRemoved());
  out.removed = RemovedAfter({std::ranges::lower_bound(removed, range.first_row),
                              std::ranges::lower_bound(removed, end_row)},
                             changes);
  for (const uint32_t row : out.removed) {
    block.Clear(row);
    if (info_.has_bias) out.bias[row - range.first_row] = 0;
  }
  return out;
}

// A copy that was loaded from a file of format 1 knows no key, but its version is that of the file
// which took its place.
Revision StoredWeight::InThisChain(const Revision& earlier) const {
  return earlier.version == log_->base().version ? log_->base() : earlier;
}

bool StoredWeight::MayFollow(const Revision& earlier) const {
  if (!takes_updates()) return false;
  const std::string key = InThisChain(earlier).next_update;
  return !key.empty() && files_.Exists(key).value_or(false);
}

// It reads the files and not the log, which starts afresh at each compaction. A chain that this
// version is not part of simply ends without reaching it.
std::optional<RowChanges> StoredWeight::ChangesSince(const Revision& earlier) const {
  if (!MayFollow(earlier)) return std::nullopt;
  std::deque<UpdateSummary> summaries;
  std::vector<const UpdateSummary*> run;
  const Revision first = InThisChain(earlier);
  for (const Revision* at = &first; at->version != info_.version;) {
    absl::StatusOr<UpdateSummary> next = files_.ReadNext(*at);
    if (!next.ok()) return std::nullopt;
    run.push_back(&summaries.emplace_back(*std::move(next)));
    at = &run.back()->result;
  }
  absl::StatusOr<RowChanges> changes = files_.Merge(run, 0, info_.shape.m);
  if (!changes.ok()) return std::nullopt;
  WriteRemovedNewRows({.m = earlier.m, .k = info_.shape.k}, *changes);
  return *std::move(changes);
}

}  // namespace gemvd
