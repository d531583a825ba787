// Kernels that the stand-in must refuse to launch, in an image of their own.

// Its job has other arguments.
extern "C" __global__ void copy_strided(int) {}

extern "C" __global__ void __launch_bounds__(64) no_job_has_this() {}
