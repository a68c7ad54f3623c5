// Addresses to listen on: HOST:PORT, [IPV6]:PORT or unix:PATH. Thread-safe; names are resolved, so
// calls may block.

#ifndef GEMVD_SERVER_RPC_ADDRESS_H_
#define GEMVD_SERVER_RPC_ADDRESS_H_

#include <string>

#include <absl/status/status.h>

namespace gemvd {

// Says why `address` is malformed or cannot be bound. gRPC gives no reason, settles for some of a
// name's addresses, and takes over a Unix socket on which another server is listening.
absl::Status CheckCanListen(const std::string& address);

// Whether only this machine can reach `address`.
bool IsLocal(const std::string& address);

// `address` with its port replaced, if it has one.
std::string WithPort(const std::string& address, int port);

// Whether `file` is a socket whose own end has the port, or the Unix path, of `address`.
bool HasPortOf(int file, const std::string& address);

}  // namespace gemvd

#endif  // GEMVD_SERVER_RPC_ADDRESS_H_
