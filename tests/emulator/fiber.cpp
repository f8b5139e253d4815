/* setcontext makes a system call, so it only starts a fiber. Later switches are the compiler's own jumps. */
#include "fiber.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <new>

namespace emu {

constexpr size_t STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10;

static Fiber *left, *entered;

#ifdef __SANITIZE_ADDRESS__
static void announce(void **saved) {
    __sanitizer_start_switch_fiber(saved, entered->stack, entered->stack_bytes);
}
static void confirm(void *saved) { __sanitizer_finish_switch_fiber(saved, &left->stack, &left->stack_bytes); }
#else
static void announce(void **) {}
static void confirm(void *) {}
#endif

Fiber *new_fiber(void (*entry)()) {
    void *memory = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory, GUARD_BYTES, PROT_NONE)) throw std::bad_alloc();
    /* Stacks of one size would put every thread's frames in the same few cache sets. */
    static size_t count;
    return new Fiber{{}, false, entry, (char *)memory + GUARD_BYTES, STACK_BYTES - count++ % 64 * 320};
}

void delete_fiber(Fiber *fiber) {
    ASAN_UNPOISON_MEMORY_REGION(fiber->stack, STACK_BYTES);
    munmap((char *)fiber->stack - GUARD_BYTES, GUARD_BYTES + STACK_BYTES);
    delete fiber;
}

static void begin() {
    confirm(nullptr);
    entered->entry();
}

__attribute__((noinline, no_sanitize("address"))) static void jump() {
    if (entered->started) __builtin_longjmp(entered->jump, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {const_cast<void *>(entered->stack), 0, entered->stack_bytes};
    makecontext(&context, begin, 0);
    entered->started = true;
    setcontext(&context);
}

__attribute__((noinline, no_sanitize("address"))) void switch_fiber(Fiber *from, Fiber *to) {
    void *saved = nullptr;
    left = from, entered = to;
    from->started = true;
    announce(&saved);
    if (!__builtin_setjmp(from->jump)) jump();
    confirm(saved);
}

} // namespace emu
