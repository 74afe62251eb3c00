// Linked into each simulated file, with its versions defined.
#pragma GCC visibility push(protected)
extern "C" {
extern const int own_version = VERSION, own_cuda = CUDA;
}

#ifdef TELLS_CUDA
extern "C" unsigned long cudnnGetCudartVersion() { return CUDA * 1000; }
#endif
