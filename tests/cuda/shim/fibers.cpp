// Runs a grid on one host thread: blocks one by one, and the threads of a block as fibers.
//
// Blocks, warps and lanes take their turns in random order, and each runs as far as it can, so a
// missing barrier gives a wrong result.
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

#define SHIM_FIBERS
#include "cuda.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 16;
enum State { READY, AT_BARRIER, AT_EXCHANGE, DONE };

struct Fiber {
    jmp_buf resume;
    char* stack;
    bool started;
    State state;
    unsigned mask;
    int from;
    unsigned long long value;
    Exchanged result;
};

Fiber fibers[MOST_THREADS], *current;
jmp_buf scheduler;
void (*kernel)(void**);
void** arguments;
const char* fault;
unsigned long long random_state;

// Visits 0 to count - 1 from a random start, upwards or downwards.
template <class Visit>
void in_random_order(long long count, Visit visit) {
    random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
    const long long start = (random_state >> 20) % count, step = random_state >> 63 ? 1 : count - 1;
    for (long long i = 0, at = start; i < count && !fault; ++i) {
        visit(at);
        at += at + step < count ? step : step - count;
    }
}

Index index_in(Index sizes, long long flat) {
    const long long line = flat / sizes.x;
    return {unsigned(flat % sizes.x), unsigned(line % sizes.y), unsigned(line / sizes.y)};
}

// Unlike swapcontext, these jumps make no system call.
void pause(State state) {
    current->state = state;
    if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
    for (;;) {
        kernel(arguments);
        pause(DONE);
    }
}

void resume(int thread) {
    current = &fibers[thread];
    threadIdx = index_in(blockDim, thread);
    if (_setjmp(scheduler)) return;
    if (current->started) _longjmp(current->resume, 1);
    if (!current->stack) current->stack = static_cast<char*>(malloc(STACK_BYTES));
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {current->stack, 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    current->started = true;
    setcontext(&context);
}

void fail(const char* message) {
    fault = message;
    _longjmp(scheduler, 1);
}

// Completes the exchange of `mask`, if each of its lanes has arrived or exited.
bool exchange(Fiber* warp, int lanes, unsigned mask) {
    unsigned present = 0, ballot = 0;
    for (int lane = 0; lane < lanes; ++lane) {
        if (!(mask >> lane & 1) || warp[lane].state == DONE) continue;
        if (warp[lane].state != AT_EXCHANGE || warp[lane].mask != mask) return false;
        present |= 1u << lane;
        ballot |= unsigned(warp[lane].value != 0) << lane;
    }
    for (int lane = 0; lane < lanes; ++lane) {
        if (!(present >> lane & 1)) continue;
        const int from = warp[lane].from;
        warp[lane].result = {present >> from & 1 ? warp[from].value : 0x7b7b7b7b7b7b7b7b, ballot};
        warp[lane].state = READY;
    }
    return true;
}

void run_warp(int first, int lanes) {
    Fiber* warp = fibers + first;
    for (bool moved = true; moved && !fault;) {
        in_random_order(lanes, [&](int lane) {
            if (warp[lane].state == READY) resume(first + lane);
        });
        moved = false;
        for (int lane = 0; lane < lanes; ++lane)
            if (warp[lane].state == AT_EXCHANGE) moved |= exchange(warp, lanes, warp[lane].mask);
    }
    for (int lane = 0; lane < lanes && !fault; ++lane)
        if (warp[lane].state == AT_EXCHANGE) fault = "deadlock: a lane of the mask never arrives";
}

void run_block(int threads) {
    for (int thread = 0; thread < threads; ++thread) fibers[thread].state = READY;
    for (bool waiting = true; waiting && !fault;) {
        in_random_order((threads + 31) / 32, [&](int warp) {
            run_warp(32 * warp, threads - 32 * warp < 32 ? threads - 32 * warp : 32);
        });
        unsigned long long votes = 0;
        for (int thread = 0; thread < threads; ++thread)
            if (fibers[thread].state == AT_BARRIER) votes += fibers[thread].value;
        waiting = false;
        for (int thread = 0; thread < threads; ++thread) {
            if (fibers[thread].state != AT_BARRIER) continue;
            fibers[thread].result.value = votes;
            fibers[thread].state = READY;
            waiting = true;
        }
    }
}

}  // namespace

extern "C" {

int shim_barrier(bool vote) {
    current->value = vote;
    pause(AT_BARRIER);
    return current->result.value;
}

Exchanged shim_exchange(unsigned mask, unsigned long long value, int from) {
    if (!(mask >> (current - fibers) % 32 & 1)) fail("a lane is not in its own mask");
    current->mask = mask, current->value = value, current->from = from;
    pause(AT_EXCHANGE);
    return current->result;
}

// g++ calls these from the checks of -fsanitize.
void __ubsan_handle_type_mismatch_v1(void*, void*) { fail("misaligned address"); }
void __ubsan_handle_out_of_bounds(void*, void*) { fail("index out of bounds"); }
void __ubsan_handle_divrem_overflow(void*, void*, void*) { fail("integer division by zero"); }

// Gives null, or what went wrong.
const char* shim_launch(void (*call)(void**), void (*spoil_shared_memory)(), void** values,
                        const Index* grid, const Index* block, unsigned long long seed) {
    kernel = call, arguments = values, gridDim = *grid, blockDim = *block;
    random_state = seed, fault = nullptr;
    in_random_order(1ll * grid->x * grid->y * grid->z, [&](long long at) {
        blockIdx = index_in(gridDim, at);
        spoil_shared_memory();
        run_block(block->x * block->y * block->z);
    });
    if (fault)
        for (Fiber& fiber : fibers) fiber.started = false;
    return fault;
}
}
