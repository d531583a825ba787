# kernels.cu, as the build has compiled it.
  .section .rodata
  .balign 16
  .globl towpath_gpu_kernels
  .hidden towpath_gpu_kernels
towpath_gpu_kernels:
  .incbin "kernels.fatbin"
  .section .note.GNU-stack, "", %progbits
