// Ends a server's connections at their sockets, which gRPC offers no way to do. Its own shutdown
// waits for a write to a caller that has stopped reading, however long that takes, and answers
// CANCELLED, which few clients retry, to each call that arrives before the last socket has closed.

#ifndef GEMVD_SERVER_RPC_HANG_UP_H_
#define GEMVD_SERVER_RPC_HANG_UP_H_

#include <string>

namespace gemvd {

// Shuts down this process's listeners on the port or Unix path of `address`, whatever their host,
// and the connections that they accepted. Callers can neither go on nor reconnect. The sockets'
// owners see them fail, and must still close them. Does nothing if /proc cannot be read.
void HangUp(const std::string& address);

}  // namespace gemvd

#endif  // GEMVD_SERVER_RPC_HANG_UP_H_
