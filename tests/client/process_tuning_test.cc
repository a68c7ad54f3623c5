#include "proto/process_tuning.h"

#include <cstdlib>

#include <grpc/grpc.h>
#include <gtest/gtest.h>
#include <openssl/crypto.h>

namespace gemvd {
namespace {

// Once OpenSSL has cleaned up, this fails for good.
bool UseOpenSsl() { return OPENSSL_init_crypto(OPENSSL_INIT_ADD_ALL_DIGESTS, nullptr) == 1; }

[[noreturn]] void UseOpenSslBeforeAndDuringExit() {
  // The first handler to be registered is the last to run.
  if (std::atexit([] { std::_Exit(UseOpenSsl() ? 0 : 1); }) != 0) std::abort();
  TuneProcessForMessages();
  if (!UseOpenSsl()) std::abort();
  std::exit(2);
}

TEST(ProcessTuningDeathTest, OpenSslWorksToTheEndOfTheProcess) {
  EXPECT_EXIT(UseOpenSslBeforeAndDuringExit(), testing::ExitedWithCode(0), "");
}

TEST(ProcessTuningTest, LastUserOfGrpcDoesNotShutItDown) {
  TuneProcessForMessages();
  grpc_init();
  grpc_shutdown_blocking();
  EXPECT_TRUE(grpc_is_initialized());
}

}  // namespace
}  // namespace gemvd
