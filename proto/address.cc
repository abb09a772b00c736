#include "proto/address.h"

#include <arpa/inet.h>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "util/printable.h"

namespace quire {

absl::StatusOr<Address> Address::Parse(std::string_view text) {
  if (text.starts_with("unix:")) return Address{.host = std::string(text)};
  const size_t colon = text.rfind(':');
  Address address = {.host = std::string(text.substr(0, colon))};
  const bool bracketed = address.host.starts_with('[') && address.host.ends_with(']');
  if (colon == std::string_view::npos || address.host.empty() ||
      address.host.find_first_of(bracketed ? "/" : ":/") != std::string::npos ||
      !absl::SimpleAtoi(std::string(text.substr(colon + 1)), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return absl::InvalidArgumentError(
        absl::StrCat("\"", Printable(text),
                     "\" is not an address; write HOST:PORT, [IPV6]:PORT or unix:PATH, with a port "
                     "from 0 to 65535"));
  }
  return address;
}

bool Address::IsLocal() const {
  if (port < 0 || absl::EqualsIgnoreCase(host, "localhost")) return true;
  if (host.starts_with('[')) {
    in6_addr ip = {};
    return inet_pton(AF_INET6, host.substr(1, host.size() - 2).c_str(), &ip) == 1 &&
           IN6_IS_ADDR_LOOPBACK(&ip);
  }
  in_addr ip = {};
  return inet_pton(AF_INET, host.c_str(), &ip) == 1 && ntohl(ip.s_addr) >> 24 == IN_LOOPBACKNET;
}

std::string Address::ToString() const { return port < 0 ? host : absl::StrCat(host, ":", port); }

}  // namespace quire
