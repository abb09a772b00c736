// Stands in for libFuzzer: runs a target on each file of a folder, and on every prefix of each.

#include <filesystem>
#include <fstream>
#include <iterator>
#include <vector>

#include "fuzzer.h"

int main(int argc, char** argv) {
  quire::Require(argc == 2 && !std::filesystem::is_empty(argv[1]), "there is a folder of seeds");
  for (const auto& entry : std::filesystem::directory_iterator(argv[1])) {
    std::ifstream file(entry.path(), std::ios::binary);
    const std::vector<uint8_t> bytes(std::istreambuf_iterator<char>(file), {});
    for (size_t size = 0; size <= bytes.size(); ++size) LLVMFuzzerTestOneInput(bytes.data(), size);
  }
}
