// Runs steps that another process has prepared. Each comes on the standard input as two counts, the
// places of the pointers, and an image of memory that starts with the launch record. A pointer in
// the image holds an offset into it. The image goes back on the standard output.

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cpu/launch.h"

using namespace layerwise;

// So that the NEON loops are the only ones that can have run.
Loops layerwise::portable_loops(int) { std::abort(); }

static bool read_words(std::vector<Address>& words) {
  return std::fread(words.data(), sizeof(Address), words.size(), stdin) == words.size();
}

int main() {
  for (std::vector<Address> counts(2); read_words(counts);) {
    std::vector<Address> pointers(counts[0]), image(counts[1]);
    if (!read_words(pointers) || !read_words(image)) return 1;
    for (Address place : pointers) image[place] += reinterpret_cast<Address>(image.data());
    step_on_cpu(*reinterpret_cast<const CpuLaunch*>(image.data()));
    std::fwrite(image.data(), sizeof(Address), image.size(), stdout);
    std::fflush(stdout);
  }
}
