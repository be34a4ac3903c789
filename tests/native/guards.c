/* Linked with --wrap, this puts every block between pages that may not be touched.
   A block ends at the second, or with GUARD_START set begins at the first. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { PAGE = 1 << 16 };

static char *guarded(size_t size) {
    size_t room = (size + PAGE - 1) / PAGE * PAGE;
    char *block = (char *)mmap(0, room + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + PAGE;
    mprotect(block, room, PROT_READ | PROT_WRITE);
    memset(block, 0xff, room); /* What is read before it is written is NaN. */
    return getenv("GUARD_START") ? block : block + room - size;
}

void *__wrap_aligned_alloc(size_t unit, size_t size) { return guarded((size + 63) / 64 * 64); }

/* The example asks for a byte more than a tensor has. */
void *__real_calloc(size_t, size_t);
void *__wrap_calloc(size_t count, size_t size) {
    return size == 1 ? guarded(count - 1) : __real_calloc(count, size);
}

void __wrap_free(void *block) {}
