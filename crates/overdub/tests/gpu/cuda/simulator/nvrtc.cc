// libnvrtc. Its image is the source, which the driver compiles, after a line that says what it is
// for.
#include <nvrtc.h>

#include <algorithm>
#include <vector>

#include "simulator.h"

struct _nvrtcProgram {
  std::string source, image;
};

namespace {
// The usual generations that releases 9, 11, 12 and 13 compile for.
std::vector<int> generations() {
  if (own_version < 1000) return {30, 35, 50, 52, 60, 61, 70};
  if (own_version < 1200) return {35, 50, 52, 60, 61, 70, 75, 80, 86, 89, 90};
  if (own_version < 1300) return {50, 52, 60, 61, 70, 75, 80, 86, 89, 90};
  return {75, 80, 86, 89, 90, 100, 120};
}

nvrtcResult size_of(nvrtcProgram program, const char* kind, size_t* bytes) {
  return *bytes = program->image.rfind(kind, 0) == 0 ? program->image.size() + 1 : 0, NVRTC_SUCCESS;
}
}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  return *major = own_version / 100, *minor = own_version % 100, NVRTC_SUCCESS;
}
const char* nvrtcGetErrorString(nvrtcResult) { return "NVRTC_ERROR"; }
nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  return *count = generations().size(), NVRTC_SUCCESS;
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return delete *program, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* bytes) {
  return *bytes = 4, NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char* log) {
  return strcpy(log, "no\n"), NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* bytes) {
  return size_of(program, "compute", bytes);
}
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* bytes) {
  return size_of(program, "sm", bytes);
}
nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* image) {
  return strcpy(image, program->image.c_str()), NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) {
  return strcpy(image, program->image.c_str()), NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* all) {
  for (int generation : generations()) *all++ = generation;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int,
                               const char* const*, const char* const*) {
  return *program = new _nvrtcProgram{source}, NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  if (!called(__func__)) return NVRTC_ERROR_COMPILATION;
  char kind[8];
  int generation = 0;
  while (count--) sscanf(options[count], "--gpu-architecture=%7[a-z]_%d", kind, &generation);
  auto all = generations();
  if (!std::count(all.begin(), all.end(), generation)) return NVRTC_ERROR_INVALID_OPTION;
  program->image = kind +
                   (" " + std::to_string(generation) + " " + std::to_string(own_version) + "\n") +
                   program->source;
  return NVRTC_SUCCESS;
}
