#include "server/flags.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <map>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/flags/commandlineflag.h>
#include <absl/flags/flag.h>
#include <absl/flags/parse.h>
#include <absl/flags/reflection.h>
#include <absl/strings/str_cat.h>

#include "base/byte_size.h"
#include "base/status_macros.h"
#include "kernels/cpu/host.h"
#include "server/telemetry/log.h"

namespace gemvd {
namespace {

using Strings = std::vector<std::string>;

const Server::Options kDefaults;

}  // namespace
}  // namespace gemvd

// NOLINTBEGIN: Abseil's macro defines names and conversions in its own style.
ABSL_FLAG(gemvd::Strings, listen, {"127.0.0.1:50051"},
          "Addresses for gRPC, separated by commas: HOST:PORT or unix:PATH");
ABSL_FLAG(std::string, metrics_listen, "127.0.0.1:9464", "Address for Prometheus, or off");
ABSL_FLAG(std::string, health_listen, "off", "Address of a plaintext port for health probes alone");
ABSL_FLAG(std::string, store, "", "Directory of the weights; by default $XDG_DATA_HOME/gemvd");
ABSL_FLAG(absl::Duration, store_poll_interval, gemvd::kDefaults.engine.weights.poll_interval,
          "How soon other servers' changes to the store are noticed");
ABSL_FLAG(std::string, device, "auto", "auto, cpu, cuda or cuda:N");
ABSL_FLAG(bool, check, false, "Checks and times the device, prints a report, and exits");
ABSL_FLAG(gemvd::ByteSize, memory_budget, {},
          "Memory for weights, such as 20GiB; auto is 90% of a GPU's free memory, or half of RAM");
ABSL_FLAG(gemvd::Strings, preload, {},
          "Prefixes of the ids to load before reporting ready, separated by commas; * is all");
ABSL_FLAG(uint32_t, max_batch, 0, "Vectors in a launch; 0 suits the device, 1 ends coalescing");
ABSL_FLAG(absl::Duration, max_batch_delay, {}, "How long a batch that is not full waits for more");
ABSL_FLAG(absl::Duration, max_batch_time,
          absl::FromChrono(gemvd::kDefaults.engine.dispatcher.max_batch_time),
          "How long a batch of over 8 vectors should take at most; 0 is any time");
ABSL_FLAG(gemvd::ByteSize, max_queue_bytes, {gemvd::kDefaults.engine.admission.max_queue_bytes},
          "Memory for accepted requests and their replies");
ABSL_FLAG(uint32_t, max_calls, gemvd::kDefaults.engine.admission.max_calls,
          "Calls and streams that are open at one time");
ABSL_FLAG(uint32_t, max_connections, gemvd::kDefaults.transport.max_connections,
          "Connections at one time; the limit on open files may lower it");
ABSL_FLAG(absl::Duration, reader_stall_timeout,
          absl::FromChrono(gemvd::kDefaults.engine.admission.reader_stall_timeout),
          "How long a call may leave all of its replies unread; 0 is for ever");
ABSL_FLAG(uint32_t, max_uploads, gemvd::kDefaults.engine.uploads.max_uploads,
          "Uploads at one time");
ABSL_FLAG(
    absl::Duration, upload_stall_timeout, gemvd::kDefaults.engine.uploads.stall_timeout,
    "How long an upload may go without a chunk, or how far it may fall behind its least rate");
ABSL_FLAG(gemvd::ByteSize, min_upload_rate, {gemvd::kDefaults.engine.uploads.min_bytes_per_second},
          "What each upload must send in a second");
ABSL_FLAG(gemvd::ByteSize, busy_upload_rate,
          {gemvd::kDefaults.engine.uploads.busy_bytes_per_second},
          "What each upload may send in a second while Gemv calls keep the device busy");
ABSL_FLAG(absl::Duration, watchdog_timeout,
          absl::FromChrono(gemvd::kDefaults.engine.dispatcher.watchdog_timeout),
          "A launch that takes longer counts as a failure of the device; 0 is never");
ABSL_FLAG(uint32_t, transport_threads, 0, "Threads for gRPC; 0 is half of the cores, from 2 to 5");
ABSL_FLAG(bool, shm, true, "Offers shared memory to clients on this host; --shm=false does not");
ABSL_FLAG(gemvd::ByteSize, shm_budget, {gemvd::kDefaults.shm.budget_bytes},
          "Memory for the regions of all those clients");
ABSL_FLAG(int32_t, shm_spinning, -1,
          "With up to this many busy channels, both sides poll, and with up to four times as many, "
          "only a GPU server's clients do; -1 is a quarter of the cores");
ABSL_FLAG(absl::Duration, drain_delay, {}, "How long to accept calls after SIGTERM, while unready");
ABSL_FLAG(absl::Duration, shutdown_timeout, gemvd::kDefaults.shutdown_timeout,
          "How long accepted calls may take after the drain delay");
ABSL_FLAG(absl::Duration, max_connection_age, {},
          "Asks clients to reconnect after this, so that they find new replicas; 0 is never");
ABSL_FLAG(std::string, tls_cert, "", "PEM file of the server's certificate chain");
ABSL_FLAG(std::string, tls_key, "", "PEM file of its private key");
ABSL_FLAG(std::string, tls_client_ca, "", "PEM file of authorities; callers need a certificate");
ABSL_FLAG(std::string, token_file, "", "File of the tokens that may use weights, one a line");
ABSL_FLAG(std::string, admin_token_file, "", "File of the tokens that may also change weights");
ABSL_FLAG(std::string, log_format, "text", "text or json");
// NOLINTEND

namespace gemvd {
namespace {

// Abseil's own help lists its own flags too, and exits with 1.
void PrintHelp() {
  std::cout << "gemvd keeps NVFP4 matrices on a GPU or CPU, and multiplies them by vectors over "
               "gRPC.\n\nExample: gemvd --store=/var/lib/gemvd --device=cuda\n\n";
  const auto flags = absl::GetAllFlags();
  for (const auto& [name, flag] : std::map(flags.begin(), flags.end())) {
    if (flag->Filename() != absl::GetFlagReflectionHandle(FLAGS_listen).Filename()) continue;
    std::cout << "  --" << name << "=" << flag->DefaultValue() << "\n      " << flag->Help()
              << "\n";
  }
}

template <typename T>
absl::StatusOr<T> InRange(const absl::Flag<T>& flag, T least, T most) {
  const T value = absl::GetFlag(flag);
  if (value >= least && value <= most) return value;
  return absl::InvalidArgumentError(absl::StrCat(
      "--", absl::GetFlagReflectionHandle(flag).Name(), " is ", absl::UnparseFlag<T>(value),
      "; it must be from ", absl::UnparseFlag<T>(least), " to ", absl::UnparseFlag<T>(most)));
}

absl::StatusOr<absl::Duration> DurationOf(const absl::Flag<absl::Duration>& flag,
                                          absl::Duration least = absl::ZeroDuration()) {
  return InRange(flag, least, absl::Hours(500));
}

void ReadUnlessAuto(const absl::Flag<ByteSize>& flag, uint64_t& bytes) {
  if (absl::GetFlag(flag).bytes != 0) bytes = absl::GetFlag(flag).bytes;
}

std::string AddressOrEmpty(const absl::Flag<std::string>& flag) {
  return absl::GetFlag(flag) == "off" ? "" : absl::GetFlag(flag);
}

absl::StatusOr<std::string> StoreDirectory() {
  if (!absl::GetFlag(FLAGS_store).empty()) return absl::GetFlag(FLAGS_store);
  for (const auto& [variable, below] :
       {std::pair("XDG_DATA_HOME", "/gemvd"), std::pair("HOME", "/.local/share/gemvd")}) {
    const char* base = std::getenv(variable);
    if (base != nullptr && base[0] == '/') return absl::StrCat(base, below);
  }
  return absl::InvalidArgumentError("--store is needed, as neither XDG_DATA_HOME nor HOME is set");
}

absl::Status ReadTransportFlags(Transport::Options& options) {
  options.addresses = absl::GetFlag(FLAGS_listen);
  if (options.addresses.empty()) return absl::InvalidArgumentError("--listen needs an address");
  ASSIGN_OR_RETURN(options.threads, InRange(FLAGS_transport_threads, 0U, 256U));
  ASSIGN_OR_RETURN(options.max_connections, InRange(FLAGS_max_connections, 1U, 1U << 20));
  ASSIGN_OR_RETURN(const absl::Duration age, DurationOf(FLAGS_max_connection_age));
  if (age != absl::ZeroDuration()) options.max_connection_age = age;
  return absl::OkStatus();
}

absl::Status ReadWeightFlags(Weights::Options& options) {
  ASSIGN_OR_RETURN(options.store_directory, StoreDirectory());
  options.memory_budget_bytes = absl::GetFlag(FLAGS_memory_budget).bytes;
  ASSIGN_OR_RETURN(options.poll_interval,
                   DurationOf(FLAGS_store_poll_interval, absl::Milliseconds(1)));
  return absl::OkStatus();
}

absl::Status ReadDispatcherFlags(Dispatcher::Options& options) {
  options.max_batch = absl::GetFlag(FLAGS_max_batch);
  ASSIGN_OR_RETURN(const absl::Duration delay,
                   InRange(FLAGS_max_batch_delay, absl::ZeroDuration(), absl::Hours(1)));
  options.max_batch_delay = absl::ToChronoNanoseconds(delay);
  ASSIGN_OR_RETURN(const absl::Duration time, DurationOf(FLAGS_max_batch_time));
  options.max_batch_time = absl::ToChronoNanoseconds(time);
  ASSIGN_OR_RETURN(const absl::Duration watchdog, DurationOf(FLAGS_watchdog_timeout));
  options.watchdog_timeout = absl::ToChronoNanoseconds(watchdog);
  return absl::OkStatus();
}

absl::Status ReadAdmissionFlags(Admission::Options& options) {
  ReadUnlessAuto(FLAGS_max_queue_bytes, options.max_queue_bytes);
  ASSIGN_OR_RETURN(options.max_calls, InRange(FLAGS_max_calls, 1U, 1U << 24));
  ASSIGN_OR_RETURN(const absl::Duration timeout, DurationOf(FLAGS_reader_stall_timeout));
  options.reader_stall_timeout = absl::ToChronoNanoseconds(timeout);
  return absl::OkStatus();
}

absl::Status ReadUploadFlags(Uploader::Options& options) {
  ASSIGN_OR_RETURN(options.max_uploads, InRange(FLAGS_max_uploads, 1U, 256U));
  ASSIGN_OR_RETURN(options.stall_timeout,
                   DurationOf(FLAGS_upload_stall_timeout, absl::Milliseconds(1)));
  ReadUnlessAuto(FLAGS_min_upload_rate, options.min_bytes_per_second);
  ReadUnlessAuto(FLAGS_busy_upload_rate, options.busy_bytes_per_second);
  return absl::OkStatus();
}

absl::Status ReadShmFlags(ShmListener::Options& options) {
  options.enabled = absl::GetFlag(FLAGS_shm);
  ReadUnlessAuto(FLAGS_shm_budget, options.budget_bytes);
  ASSIGN_OR_RETURN(const int32_t spinning, InRange(FLAGS_shm_spinning, -1, 256));
  options.max_spinning = spinning >= 0 ? spinning : cpu::InspectHost().threads / 4;
  return absl::OkStatus();
}

absl::Status ReadServerFlags(Server::Options& options) {
  RETURN_IF_ERROR(ReadTransportFlags(options.transport));
  RETURN_IF_ERROR(ReadShmFlags(options.shm));
  RETURN_IF_ERROR(ReadWeightFlags(options.engine.weights));
  RETURN_IF_ERROR(ReadDispatcherFlags(options.engine.dispatcher));
  RETURN_IF_ERROR(ReadUploadFlags(options.engine.uploads));
  RETURN_IF_ERROR(ReadAdmissionFlags(options.engine.admission));
  options.metrics_listen = AddressOrEmpty(FLAGS_metrics_listen);
  options.health_listen = AddressOrEmpty(FLAGS_health_listen);
  options.preload = absl::GetFlag(FLAGS_preload);
  std::ranges::replace(options.preload, std::string("*"), std::string());
  ASSIGN_OR_RETURN(options.drain_delay, DurationOf(FLAGS_drain_delay));
  ASSIGN_OR_RETURN(options.shutdown_timeout, DurationOf(FLAGS_shutdown_timeout));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Settings> ParseFlags(int argc, char** argv) {
  for (const std::string_view argument : std::span(argv + 1, argv + argc)) {
    if (argument == "--help" || argument == "-h") {
      PrintHelp();
      std::exit(EXIT_SUCCESS);
    }
    if (argument == "--version") {
      std::cout << "gemvd " GEMVD_VERSION "\n";
      std::exit(EXIT_SUCCESS);
    }
  }
  const std::vector<char*> arguments = absl::ParseCommandLine(argc, argv);

  const std::string format = absl::GetFlag(FLAGS_log_format);
  if (format != "text" && format != "json") {
    return absl::InvalidArgumentError("--log_format is " + format + "; it must be text or json");
  }
  SetLogFormat(format == "json" ? LogFormat::kJson : LogFormat::kText);
  if (arguments.size() > 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("unexpected argument ", arguments[1], "; gemvd takes only flags"));
  }

  Settings settings = {.device = absl::GetFlag(FLAGS_device),
                       .check = absl::GetFlag(FLAGS_check),
                       .security = {.tls_cert = absl::GetFlag(FLAGS_tls_cert),
                                    .tls_key = absl::GetFlag(FLAGS_tls_key),
                                    .tls_client_ca = absl::GetFlag(FLAGS_tls_client_ca),
                                    .token_file = absl::GetFlag(FLAGS_token_file),
                                    .admin_token_file = absl::GetFlag(FLAGS_admin_token_file)}};
  if (!settings.check) RETURN_IF_ERROR(ReadServerFlags(settings.server));
  return settings;
}

}  // namespace gemvd
