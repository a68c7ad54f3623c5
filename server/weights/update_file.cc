#include "server/weights/update_file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <initializer_list>
#include <memory>

#include <absl/strings/str_format.h>

#include "base/bytes_of.h"
#include "base/status_macros.h"
#include "gemv/store/v1/header.pb.h"
#include "kernels/nvfp4/scan.h"
#include "server/weights/file_frame.h"

namespace gemvd {
namespace {

using gemv::store::v1::UpdateHeader;

constexpr Magic kUpdateMagic = {'G', 'E', 'M', 'V', 'D', 'U', 'P', 'D'};
constexpr uint32_t kUpdateFormat = 2;

Checksum ChecksumOfAll(std::initializer_list<Bytes> parts) {
  RunningChecksum checksum;
  for (const Bytes part : parts) checksum.Add(part);
  return checksum.value();
}

uint32_t ListedRows(const UpdateHeader& header) { return header.appends() ? 0 : header.written(); }

// The version's derivation must stay the same in every release.
Revision ResultOf(const UpdateHeader& header, const Revision& before) {
  const std::array counts = {header.written(), ListedRows(header), header.removals()};
  return {.version = ToHex(ChecksumOfAll({BytesOf(header.follows()), BytesOf(counts),
                                          BytesOf(header.numbers_checksum()),
                                          BytesOf(header.values_checksum())})),
          .next_update = header.next_update(),
          .m = before.m + (header.appends() ? header.written() : 0),
          .removed_rows = header.removed_rows()};
}

// One thing that one update does to one row.
struct RowEvent {
  static constexpr uint32_t kRemoval = -1;

  uint32_t row;
  uint32_t update;
  // Among the rows that the update writes, or kRemoval.
  uint32_t position;
};

// The last event of each row in the range, in order of row.
std::vector<RowEvent> LastEvents(std::span<const UpdateSummary* const> updates, uint32_t first_row,
                                 uint32_t end_row) {
  std::vector<RowEvent> events;
  for (uint32_t index = 0; index < updates.size(); ++index) {
    const auto note = [&](uint32_t row, uint32_t position) {
      if (row >= first_row && row < end_row) events.push_back({row, index, position});
    };
    const UpdateSummary& update = *updates[index];
    for (uint32_t i = 0; i < update.written; ++i) note(update.RowOf(i), i);
    for (const uint32_t row : update.remove) note(row, RowEvent::kRemoval);
  }
  // Each row's newest event comes first, and is the one that `unique` keeps.
  std::ranges::sort(events, [](const RowEvent& a, const RowEvent& b) {
    return a.row != b.row ? a.row < b.row : a.update > b.update;
  });
  events.erase(std::ranges::unique(events, {}, &RowEvent::row).begin(), events.end());
  return events;
}

}  // namespace

std::string UpdatePath(const std::string& stem, const std::string& key) {
  return (stem + "." + key).append(kUpdateSuffix);
}

uint64_t UpdateFiles::ValueBytes(uint32_t rows) const {
  return rows * (row_.bytes() + (has_bias_ ? sizeof(float) : 0));
}

absl::StatusOr<Revision> UpdateFiles::Write(File& file, const Revision& before,
                                            const UpdateFields& update,
                                            uint32_t removed_rows) const {
  UpdateHeader header;
  header.set_weight_id(id_);
  header.set_follows(before.version);
  header.set_next_update(NewUpdateKey());
  header.set_written(update.written(row_));
  header.set_appends(update.appended(row_) > 0);
  header.set_removals(update.remove.size());
  header.set_removed_rows(removed_rows);
  header.set_numbers_checksum(
      StringOf(ChecksumOfAll({BytesOf(update.rows), BytesOf(update.remove)})));
  header.set_values_checksum(StringOf(ChecksumOfAll({update.codes, update.scales, update.bias})));
  const std::vector<uint8_t> frame =
      EncodeFrame(kUpdateMagic, kUpdateFormat, header.SerializeAsString());

  uint64_t offset = 0;
  for (const Bytes part : {Bytes(frame), BytesOf(update.rows), BytesOf(update.remove), update.codes,
                           update.scales, update.bias}) {
    RETURN_IF_ERROR(file.Write(offset, part));
    offset += part.size();
  }
  RETURN_IF_ERROR(file.Sync());
  return ResultOf(header, before);
}

absl::StatusOr<UpdateSummary> UpdateFiles::ReadNext(const Revision& before) const {
  ASSIGN_OR_RETURN(const std::unique_ptr<File> file, disk_.Open(PathOf(before.next_update)));
  absl::StatusOr<UpdateSummary> update = ReadSummary(*file, before);
  if (!update.ok()) return ExplainVerdict(update.status(), id_, *file);
  return update;
}

absl::StatusOr<UpdateSummary> UpdateFiles::ReadSummary(const File& file,
                                                       const Revision& before) const {
  ASSIGN_OR_RETURN(const FileStamp stamp, file.Stamp());
  ASSIGN_OR_RETURN(const Frame frame, ReadFrame(file, kUpdateMagic));
  UpdateHeader header;
  UpdateSummary update = {.file = {before.next_update, stamp}};
  Checksum numbers_checksum;
  if (!header.ParseFromString(frame.message) || !IsUpdateKey(header.next_update()) ||
      !ParseChecksum(header.numbers_checksum(), numbers_checksum) ||
      !ParseChecksum(header.values_checksum(), update.values_checksum) ||
      (header.appends() && header.written() > kMaxM - before.m)) {
    return absl::DataLossError("its header is malformed");
  }
  if (header.weight_id() != id_ || header.follows() != before.version) {
    return absl::DataLossError(absl::StrFormat("it does not follow version %s", before.version));
  }
  const uint64_t rows_bytes = ListedRows(header) * sizeof(uint32_t);
  RETURN_IF_ERROR(CheckFileSize(stamp.size, frame.bytes + rows_bytes +
                                                header.removals() * sizeof(uint32_t) +
                                                ValueBytes(header.written())));
  update.written = header.written();
  update.rows.resize(ListedRows(header));
  update.remove.resize(header.removals());
  update.result = ResultOf(header, before);
  RETURN_IF_ERROR(file.Read(frame.bytes, MutableBytesOf(update.rows)));
  RETURN_IF_ERROR(file.Read(frame.bytes + rows_bytes, MutableBytesOf(update.remove)));
  if (ChecksumOfAll({BytesOf(update.rows), BytesOf(update.remove)}) != numbers_checksum) {
    return absl::DataLossError("its row numbers do not match their checksum");
  }
  const absl::Status valid = ValidateRowNumbers(update.rows, update.remove, id_, before.m);
  if (!valid.ok()) return absl::DataLossError(valid.message());
  return update;
}

absl::Status UpdateFiles::ReadValues(const File& file, const UpdateSummary& update,
                                     std::vector<uint8_t>& values) const {
  values.resize(ValueBytes(update.written));
  RETURN_IF_ERROR(file.Read(update.file.stamp.size - values.size(), values));
  if (ChecksumOf(values) != update.values_checksum) {
    return absl::DataLossError("its rows do not match their checksum");
  }
  const Shape shape = {.m = update.written, .k = row_.k};
  if (FindNanScale(Bytes(values).subspan(shape.code_bytes(), shape.scale_bytes())) ||
      FindNonFinite(FloatType::kF32, Bytes(values).subspan(shape.bytes()))) {
    return absl::DataLossError("it has a NaN scale, or a bias that is not finite");
  }
  return absl::OkStatus();
}

absl::StatusOr<RowChanges> UpdateFiles::Merge(std::span<const UpdateSummary* const> updates,
                                              uint32_t first_row, uint32_t end_row) const {
  struct Copy {
    uint32_t from;
    uint32_t to;
  };
  RowChanges changes;
  std::vector<std::vector<Copy>> copies_by_update(updates.size());
  for (const RowEvent& event : LastEvents(updates, first_row, end_row)) {
    if (event.position == RowEvent::kRemoval) {
      changes.remove.push_back(event.row);
    } else {
      copies_by_update[event.update].push_back(
          {.from = event.position, .to = static_cast<uint32_t>(changes.rows.size())});
      changes.rows.push_back(event.row);
    }
  }
  changes.codes.resize(changes.rows.size() * row_.code_bytes());
  changes.scales.resize(changes.rows.size() * row_.scale_bytes());
  changes.bias.resize(has_bias_ ? changes.rows.size() : 0);

  std::vector<uint8_t> values;
  for (size_t index = 0; index < updates.size(); ++index) {
    const std::vector<Copy>& copies = copies_by_update[index];
    if (copies.empty()) continue;
    const UpdateSummary& update = *updates[index];
    ASSIGN_OR_RETURN(const std::unique_ptr<File> file, disk_.Open(PathOf(update.file.key)));
    RETURN_IF_ERROR(ExplainVerdict(ReadValues(*file, update, values), id_, *file));

    const uint8_t* array = values.data();
    const auto copy_array = [&](size_t row_bytes, MutableBytes to) {
      for (const Copy& copy : copies) {
        std::memcpy(&to[copy.to * row_bytes], array + copy.from * row_bytes, row_bytes);
      }
      array += update.written * row_bytes;
    };
    copy_array(row_.code_bytes(), changes.codes);
    copy_array(row_.scale_bytes(), changes.scales);
    if (has_bias_) copy_array(sizeof(float), MutableBytesOf(changes.bias));
  }
  return changes;
}

}  // namespace gemvd
