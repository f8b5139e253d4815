/* Stacks that one host thread switches between. */
#pragma once

#include <cstddef>

namespace emu {

/* A zeroed one stands for the host thread's own stack. */
struct Fiber {
    void *jump[5];
    bool started;
    void (*entry)(); /* never returns */
    const void *stack;
    size_t stack_bytes;
};

Fiber *new_fiber(void (*entry)());
void delete_fiber(Fiber *fiber);
void switch_fiber(Fiber *from, Fiber *to);

} // namespace emu
