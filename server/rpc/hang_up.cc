#include "server/rpc/hang_up.h"

#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>
#include <system_error>
#include <vector>

#include <absl/strings/numbers.h>

#include "server/rpc/address.h"

namespace gemvd {
namespace {

std::vector<int> SocketsOn(const std::string& address) {
  std::vector<int> sockets;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end; entry != end;
       entry.increment(error)) {
    int file = 0;
    if (absl::SimpleAtoi(entry->path().filename().string(), &file) && HasPortOf(file, address)) {
      sockets.push_back(file);
    }
  }
  return sockets;
}

bool IsListener(int socket) {
  int listens = 0;
  socklen_t size = sizeof listens;
  return getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) == 0 && listens != 0;
}

void StopListening(int listener) {
  shutdown(listener, SHUT_RDWR);
  // That resets the connections which wait to be accepted over TCP, but not on a Unix socket.
  while (true) {
    const int waiting = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (waiting < 0) return;
    close(waiting);
  }
}

}  // namespace

void HangUp(const std::string& address) {
  // Listeners go first, so that the second look misses no connection.
  for (const int socket : SocketsOn(address)) {
    if (IsListener(socket)) StopListening(socket);
  }
  for (const int socket : SocketsOn(address)) shutdown(socket, SHUT_RDWR);
}

}  // namespace gemvd
