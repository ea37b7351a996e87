// A stack, and a switch between stacks. A kernel switches at every shuffle, so x86-64 avoids ucontext's system calls.
#pragma once
#include <cstddef>
#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace emulator {

constexpr size_t STACK_BYTES = 256 << 10;

#if defined(__x86_64__)

extern "C" void emulator_switch_stack(void** save, void* load);

struct Fiber {
  void* top;

  void start(char* stack, size_t bytes, void (*body)()) {
    // Six saved registers, then `body` as the address to return to, then the slot that a call would have pushed.
    void** frame = (void**)(stack + bytes) - 8;
    frame[6] = (void*)body;
    top = frame;
  }
  void switch_to(Fiber& other) { emulator_switch_stack(&top, other.top); }
};

#define DEFINE_FIBER_SWITCH                                                             \
  asm(".text; .globl emulator_switch_stack; .hidden emulator_switch_stack\n"            \
      "emulator_switch_stack:\n"                                                        \
      "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"              \
      "mov %rsp, (%rdi); mov %rsi, %rsp\n"                                              \
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

#else

struct Fiber {
  ucontext_t context;

  void start(char* stack, size_t bytes, void (*body)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = bytes;
    makecontext(&context, body, 0);
  }
  void switch_to(Fiber& other) { swapcontext(&context, &other.context); }
};

#define DEFINE_FIBER_SWITCH

#endif

}  // namespace emulator
