// Linked into each simulated file, with its versions defined.
#pragma GCC visibility push(protected)
extern "C" {
extern const int own_version = VERSION, own_cuda = CUDA;
}

// A part of cuDNN that has no other code still tells its versions.
#ifdef TELLS_VERSIONS
extern "C" unsigned long cudnnGetCudartVersion() { return CUDA * 1000; }
extern "C" int cudnnGetProperty(int property, int* value) {
  return *value = property == 0 ? VERSION / 100 : property == 1 ? VERSION % 100 : 2, 0;
}
#endif
