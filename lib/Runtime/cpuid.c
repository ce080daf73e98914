// What the processor says of itself, which under an emulator or a hypervisor may be less than the kernel lists.
#if defined(__x86_64__)
#include <cpuid.h>
#include <stdbool.h>

/// `output` counts EAX, EBX, ECX and EDX from 0. The system must also save all the register `states`, as bits of XCR0.
bool placed_cpuid_has(unsigned leaf, unsigned subleaf, unsigned output, unsigned bit, unsigned states) {
  unsigned eax, ebx, ecx, edx, saved = 0;
  if (__get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_OSXSAVE))
    __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  if ((saved & states) != states || !__get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx))
    return false;
  return (unsigned[]){eax, ebx, ecx, edx}[output] >> bit & 1;
}
#endif
