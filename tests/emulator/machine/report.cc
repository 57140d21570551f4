// Says where threads are, by the lines of the kernel's source.
#include <dlfcn.h>

#include <cstdio>
#include <set>
#include <sstream>

#include "tests/emulator/machine/state.h"

namespace emulator {
namespace {

// The addresses of the calls that led to a frame, from the innermost.
std::vector<const char*> Calls(const Thread& thread, const void* frame) {
  std::vector<const char*> calls;
  for (auto at = static_cast<const char* const*>(frame); thread.fibre.Holds(at) && at[1];) {
    calls.push_back(at[1] - 1);
    at = reinterpret_cast<const char* const*>(at[0]);
  }
  return calls;
}

std::string SourceLines(const std::vector<const char*>& calls) {
  std::ostringstream command;
  const void* library = nullptr;
  command << "true";
  for (const char* call : calls) {
    Dl_info info;
    if (!dladdr(call, &info)) continue;
    if (info.dli_fbase != library) command << "; addr2line -i -e '" << info.dli_fname << "'";
    library = info.dli_fbase;
    command << " " << std::hex << call - static_cast<const char*>(library);
  }
  std::istringstream output(OutputOf(command.str()));
  std::string lines;
  for (std::string line; std::getline(output, line);) {
    if (line.starts_with("??") || line.find("tests/emulator/machine") != line.npos) continue;
    lines += "    " + line.substr(0, line.find(" (discriminator")) + "\n";
  }
  return lines;
}

}  // namespace

std::string OutputOf(const std::string& command, int* status) {
  FILE* const pipe = popen(("(" + command + ") 2>&1").c_str(), "r");
  std::string output;
  for (int letter; pipe && (letter = std::fgetc(pipe)) != EOF;) output += static_cast<char>(letter);
  const int result = pipe ? pclose(pipe) : -1;
  if (status) *status = result;
  return output;
}

std::string Describe(const Thread& thread, const void* frame) {
  const Block& block = *thread.block;
  std::ostringstream text;
  text << "  thread " << &thread - block.threads.data() << " of block (" << block.index.x << ", " << block.index.y
       << ", " << block.index.z << "), at\n";
  return text.str() + SourceLines(Calls(thread, frame));
}

std::string DescribeDeadlock() {
  std::ostringstream text;
  text << "deadlock. The first thread that waits in each place:\n";
  std::set<std::vector<const char*>> places;
  for (const Block& block : cluster->blocks) {
    for (const Thread& thread : block.threads) {
      if (!thread.waits_for || !places.insert(Calls(thread, thread.fibre.frame())).second) continue;
      text << thread.waits_for << ":" << Describe(thread, thread.fibre.frame());
    }
    for (const auto& [address, barrier] : block.mbarriers) {
      if (barrier.waiting.empty()) continue;
      text << "Rank " << block.rank << "'s mbarrier at byte " << address - kSharedBase << " is in phase "
           << barrier.phase << ", and lacks " << barrier.pending << " arrivals and " << barrier.bytes << " bytes.\n";
    }
  }
  return text.str();
}

}  // namespace emulator
