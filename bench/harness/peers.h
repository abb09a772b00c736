// The times that other attention kernels were recorded at, from bench/peers/.

#pragma once

#include <map>
#include <string>
#include <string_view>

namespace quire {

struct PeerTime {
  std::string peer;
  double us = 0;
};

// The fastest peer for each case's name. Empty unless times were recorded on this kind of device.
std::map<std::string, PeerTime> BestRecordedPeers(std::string_view device_name);

}  // namespace quire
