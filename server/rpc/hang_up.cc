#include "server/rpc/hang_up.h"

#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>
#include <system_error>

#include <absl/strings/numbers.h>

#include "server/rpc/address.h"

namespace gemvd {
namespace {

void ForEachSocketOn(const std::string& address, void (*act)(int socket)) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end; entry != end;
       entry.increment(error)) {
    int file = 0;
    if (absl::SimpleAtoi(entry->path().filename().string(), &file) && HasPortOf(file, address)) {
      act(file);
    }
  }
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
  // Listeners go first, or they would replace the connections as fast as those end.
  ForEachSocketOn(address, [](int socket) {
    if (IsListener(socket)) StopListening(socket);
  });
  ForEachSocketOn(address, [](int socket) { shutdown(socket, SHUT_RDWR); });
}

}  // namespace gemvd
