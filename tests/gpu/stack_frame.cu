// The build must refuse this kernel. Registers cannot be indexed, so its array is on the stack.
extern "C" __global__ void spills(const unsigned* indices, unsigned count, unsigned* out) {
  unsigned sums[16] = {};
  for (unsigned at = 0; at < count; ++at)
    sums[indices[at] % 16] += at;
  *out = sums[count % 16];
}
