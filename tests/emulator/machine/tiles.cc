// Compiles a tile's kernel into a library of its own, and loads it, when it is first asked for.
#include <dlfcn.h>

#include <stdexcept>

#include "tests/emulator/machine/state.h"

namespace emulator {
namespace {

std::string build_command, build_folder;
std::map<std::pair<std::string, int>, TileFinder> finders;

}  // namespace

void SetBuild(const char* command, const char* folder) { build_command = command, build_folder = folder; }

bool RegisterTile(const char* key, int index, TileFinder finder) {
  return finders.emplace(std::pair(key, index), finder).second;
}

TileFinder LoadTile(const char* source, const char* key, int index) {
  if (!finders.contains({key, index})) {
    const std::string library = build_folder + "/" + source + "." + std::to_string(index) + ".tile.so";
    int status;
    const std::string output = OutputOf(build_command + " '" + library + "'", &status);
    if (status != 0) throw std::runtime_error("a tile failed to compile:\n" + output);
    if (!dlopen(library.c_str(), RTLD_NOW)) throw std::runtime_error(dlerror());
  }
  return finders.at({key, index});
}

}  // namespace emulator
