#include "server/rpc/gemv_reply.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

#include "server/rpc/field_reader.h"

namespace gemvd {
namespace {

using google::protobuf::io::CodedOutputStream;

// More than the tags, sizes and numbers before a reply's payload take, or those after it.
constexpr size_t kMargin = 32;
constexpr size_t kMaxRowBytes = 5;
// Starts the results on a boundary of 128 bytes, so that a GPU writes whole cache lines.
constexpr size_t kPadding = 128 - kMargin;

uint64_t ResultBytes(const GemvPlan& plan) { return plan.values() * SizeOf(plan.c_type); }
uint64_t RowCount(const GemvPlan& plan) { return plan.has_rows ? plan.values() : 0; }

uint64_t BufferBytes(const GemvPlan& plan, std::string_view version) {
  return kMargin + ResultBytes(plan) + RowCount(plan) * kMaxRowBytes + version.size() + kMargin;
}

// The back end's memory is for results that its device writes, which top rows are not.
Buffer NewBuffer(const GemvPlan& plan, std::string_view version, Backend* backend) {
  const size_t bytes = kPadding + BufferBytes(plan, version);
  auto lent = backend != nullptr && !plan.has_rows ? backend->NewResultMemory(bytes) : nullptr;
  Buffer buffer = lent ? Buffer(std::move(lent), bytes) : Buffer(bytes);
  buffer.Keep(buffer.bytes().subspan(kPadding));
  return buffer;
}

// Grows a message in both directions, as a field's size is known only once its content is written.
// The caller provides the room. Every tag here is one byte.
class MessageWriter {
 public:
  explicit MessageWriter(MutableBytes content)
      : begin_(content.data()), end_(begin_ + content.size()) {}

  MutableBytes message() const { return {begin_, end_}; }

  void AppendVarint(uint64_t value) { end_ = CodedOutputStream::WriteVarint64ToArray(value, end_); }

  void Append(uint8_t tag, uint64_t value) {
    *end_++ = tag;
    AppendVarint(value);
  }

  void AppendText(uint32_t number, std::string_view text) {
    Append(BytesTag(number), text.size());
    end_ = std::ranges::copy(text, end_).out;
  }

  void Prepend(uint8_t tag, uint64_t value) {
    begin_ -= CodedOutputStream::VarintSize64(value);
    static_cast<void>(CodedOutputStream::WriteVarint64ToArray(value, begin_));
    *--begin_ = tag;
  }

  // Makes all that is written so far the content of one field.
  void WrapAs(uint32_t number) { Prepend(BytesTag(number), message().size()); }

 private:
  uint8_t* begin_;
  uint8_t* end_;
};

}  // namespace

absl::StatusOr<uint64_t> GemvReply::BytesFor(const GemvPlan& plan,
                                             std::string_view weight_version) {
  const uint64_t bytes = BufferBytes(plan, weight_version);
  if (bytes > kMaxMessageBytes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the reply of %d x %d values needs %d bytes; the limit of a message is %d. Send fewer "
        "vectors, or use top_k",
        plan.count, plan.width, bytes, kMaxMessageBytes));
  }
  return bytes + RowCount(plan) * sizeof(uint32_t);
}

GemvReply::GemvReply(const GemvPlan& plan, std::string_view weight_version, Backend* backend)
    : plan_(plan),
      weight_version_(weight_version.begin(), weight_version.end()),
      buffer_(NewBuffer(plan, weight_version, backend)),
      rows_(RowCount(plan)) {}

MutableBytes GemvReply::c(uint32_t vector) const {
  const size_t size = plan_.width * SizeOf(plan_.c_type);
  return buffer_.bytes().subspan(kMargin + vector * size, size);
}

std::span<uint32_t> GemvReply::rows(uint32_t vector) {
  if (!plan_.has_rows) return {};
  return std::span(rows_).subspan(size_t{vector} * plan_.width, plan_.width);
}

Buffer GemvReply::Encode(std::optional<uint64_t> stream_id) && {
  MessageWriter writer(buffer_.bytes().subspan(kMargin, ResultBytes(plan_)));
  writer.WrapAs(1);
  writer.Append(VarintTag(2), WireNumberOf(plan_.c_type));
  writer.Append(VarintTag(3), plan_.count);
  writer.Append(VarintTag(4), plan_.width);
  if (plan_.has_rows) {
    size_t packed_size = 0;
    for (const uint32_t row : rows_) packed_size += CodedOutputStream::VarintSize32(row);
    writer.Append(BytesTag(5), packed_size);
    for (const uint32_t row : rows_) writer.AppendVarint(row);
  }
  writer.AppendText(6, {weight_version_.data(), weight_version_.size()});
  if (stream_id) {
    writer.WrapAs(2);
    writer.Prepend(VarintTag(1), *stream_id);
  }
  buffer_.Keep(writer.message());
  return std::move(buffer_);
}

Buffer EncodeStreamError(uint64_t stream_id, const absl::Status& status) {
  // One byte that is not UTF-8, perhaps from a path, would make the caller reject the stream.
  std::string text(status.message());
  std::ranges::replace_if(text, [](unsigned char c) { return c > 0x7F; }, '?');

  Buffer buffer(kMargin + text.size() + kMargin);
  MessageWriter writer(buffer.bytes().subspan(kMargin, 0));
  writer.Append(VarintTag(1), status.raw_code());
  writer.AppendText(2, text);
  writer.WrapAs(3);
  writer.Prepend(VarintTag(1), stream_id);
  buffer.Keep(writer.message());
  return buffer;
}

}  // namespace gemvd
