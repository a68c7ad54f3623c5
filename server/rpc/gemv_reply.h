// The reply to a Gemv request, serialized around its results. The back end writes them in place,
// and the same buffer goes to the socket:
//
//   | spare | stream id | tag, size | c[count][width] | type, count, width, rows, version | spare |
//
// A GemvReply serves one thread at a time, though its results may be written concurrently.

#ifndef GEMVD_SERVER_RPC_GEMV_REPLY_H_
#define GEMVD_SERVER_RPC_GEMV_REPLY_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <absl/container/inlined_vector.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "kernels/backend.h"
#include "server/rpc/buffer.h"
#include "server/rpc/gemv_request.h"

namespace gemvd {

class GemvReply {
 public:
  // The memory that a reply needs. RESOURCE_EXHAUSTED if it would not fit in a message.
  static absl::StatusOr<uint64_t> BytesFor(const GemvPlan& plan, std::string_view weight_version);

  // Only if BytesFor allows it. The memory is the back end's, if it has any to spare.
  GemvReply(const GemvPlan& plan, std::string_view weight_version, Backend* backend = nullptr);

  // Where one vector's results belong. `rows` is empty without top_k.
  MutableBytes c(uint32_t vector) const;
  std::span<uint32_t> rows(uint32_t vector);

  // A GemvResponse, or with an id, a StreamGemvResponse.
  Buffer Encode(std::optional<uint64_t> stream_id) &&;

 private:
  GemvPlan plan_;
  // Room for the versions that the server makes, which std::string would allocate.
  absl::InlinedVector<char, 32> weight_version_;
  Buffer buffer_;
  std::vector<uint32_t> rows_;
};

// A StreamGemvResponse that holds an error.
Buffer EncodeStreamError(uint64_t stream_id, const absl::Status& status);

}  // namespace gemvd

#endif  // GEMVD_SERVER_RPC_GEMV_REPLY_H_
