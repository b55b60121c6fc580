// As much of the CUDA driver as torch needs to believe that its context exists.

enum { NO_DEVICE = 100 };

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = 1; return 0; }
int cuCtxGetCurrent(void **context) { *context = (void *)16; return 0; }
int cuCtxSetCurrent(void *context) { return 0; }

// A library that talks to the driver itself, such as XLA, finds no device and stays on the CPU.
int cuInit(unsigned flags) { return NO_DEVICE; }
