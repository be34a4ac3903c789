"""The run-time support in every model: its memory, and a pool of threads.

A call is one parallel region. Each thread goes through all the stages, and each stage has a task
for every thread that it can keep busy. A stage ends when its tasks are done, by whichever threads,
so one that has lost its core, or did not survive a fork, holds nothing up.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum

from graphlathe.backends.native.code.builder import Builder
from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.code.values import I8, I32, I64, POINTER, Type, Value
from graphlathe.backends.native.kernels.writer import Writer

MOST_THREADS = 256
_WORDS_IN_A_LINE = 16  # Two lines, which the hardware fetches together.
# In nanoseconds or thereabouts: before a waiting thread takes others' tasks, before it lets others
# have its core, and before an idle one sleeps.
_PATIENCE, _SPIN, _IDLE = 3_000, 50_000, 1_000_000
_PAUSE = 25
_FUTEX, _WAIT, _WAKE = {"x86_64": 202, "aarch64": 98}, 128, 129
_HUGE_PAGE, _USE_HUGE_PAGES = 2**21, 14
_CLOSED = 1 << 32
_CORE_SET_BYTES = 128


class Field(IntEnum):
    """The words of a model's state. Those that threads write have a cache line each."""

    WEIGHTS, THREADS, MEMORY, CAPACITY, TIMES, TENSORS, SIZES, WALK, SCRATCH, SCRATCH_SIZE = range(
        10
    )
    # The last is the core that the caller was last seen on, plus one.
    STARTED, STOPPING, PROCESS, CORE = range(10, 14)
    # Counts calls, and idle threads sleep on it.
    CALLS = 1 * _WORDS_IN_A_LINE
    SLEEPING = CALLS + 1
    # How many workers are in the present call, plus `_CLOSED` once it has ended.
    INSIDE = 2 * _WORDS_IN_A_LINE
    DONE = 3 * _WORDS_IN_A_LINE
    # For each thread: the last stage whose task of that number is taken; then its handle.
    TAKEN = 4 * _WORDS_IN_A_LINE


_WORDS = Field.TAKEN + MOST_THREADS * _WORDS_IN_A_LINE


class Function(Writer):
    """One whose first parameter is a model's state. It sets its own `sizes` if it needs them."""

    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(isa)
        self.model = self.sizes

    def word(self, field: int | Value) -> Value:
        return self.model.offset(field, I64)

    def get(self, field: Field, kind: Type = I64) -> Value:
        return self.load(self.word(field), kind)

    def set(self, field: Field, value: Value | int) -> None:
        self.store(self.word(field), self.value(value, I64))

    def peek(self, field: int | Value) -> Value:
        return self.emit(I64, f"load atomic i64, {self.word(field)} seq_cst, align 8")

    def change(self, how: str, field: int | Value, value: Value | int) -> Value:
        """Atomically. Gives what was there."""
        return self.emit(
            I64, f"atomicrmw {how} {self.word(field)}, {self.value(value, I64)} seq_cst"
        )

    def taken(self, thread: Value) -> Value:
        return thread * _WORDS_IN_A_LINE + int(Field.TAKEN)

    def handle(self, thread: Value) -> Value:
        return self.load(self.word(self.taken(thread) + 1), I64)

    def libc(self, name: str, *given: Value | int, result: Type = I32) -> Value:
        return self.call(
            name, result, *(self.value(x, I64) for x in given), varying=name == "syscall"
        )

    def through(self, function: Value, *given: Value) -> None:
        self.do(f"call void {function.text}({', '.join(map(str, given))})")

    def wait_while(
        self, condition: Callable[[], Value], meanwhile: Callable[[Value], None] | None = None
    ) -> None:
        waited = self.variable(0)
        with self.repeat_while(condition):
            if meanwhile:
                meanwhile(waited.value)
            if self.isa.machine == "x86_64":
                self.call("llvm.x86.sse2.pause", None)
            else:
                self.call("llvm.aarch64.isb", None, self.value(15, I32))
            waited.value = waited.value + _PAUSE
            with self.when(waited.value > _SPIN):
                self.libc("sched_yield")
                waited.value = waited.value + 20 * _PAUSE

    def futex(self, action: int, value: Value | int) -> None:
        self.libc(
            "syscall",
            _FUTEX[self.isa.machine],
            self.word(Field.CALLS),
            action,
            value,
            0,
            result=I64,
        )

    def now(self) -> Value:
        place = self.on_stack(I64, 2)
        self.libc("clock_gettime", self.value(1, I32), place)
        return self.load(place, I64) * 10**9 + self.load(place.offset(1, I64), I64)

    def wake_all(self) -> None:
        self.change("add", Field.CALLS, 1)
        with self.when(self.peek(Field.SLEEPING) > 0):
            self.futex(_WAKE, MOST_THREADS)


def support(isa: InstructionSet) -> Iterator[tuple[str, Builder, Value | None]]:
    """Each function's name, code and result."""
    for write in (
        _stage,
        _mark,
        _worker,
        _reserve,
        _launch,
        model_create,
        model_time_into,
        model_destroy,
    ):
        code = Function(isa)
        yield write.__name__.lstrip("_"), code, write(code)


def _stage(code: Function) -> Value:
    """Takes the thread, the stage's number, its tasks, all earlier tasks, and its function."""
    thread, number, tasks, earlier = (code.parameter(I64) for _ in range(4))
    function, goal = code.parameter(POINTER), earlier + tasks

    def attempt(task: Value) -> None:
        with code.when(code.peek(code.taken(task)) < number):  # noqa: SIM117
            with code.when(code.change("max", code.taken(task), number) < number):
                code.through(function, code.model, thread, task, tasks)
                code.change("add", Field.DONE, 1)

    def help_others(waited: Value) -> None:
        with code.when(waited.equals(_PATIENCE)), code.loop(0, tasks) as task:
            attempt((task + thread) % tasks)

    with code.when(thread < tasks):
        attempt(thread)
    code.wait_while(lambda: code.peek(Field.DONE) < goal, help_others)
    return goal


def _mark(code: Function) -> None:
    """Note when a step starts."""
    code.store(code.get(Field.TIMES, POINTER).offset(code.parameter(I64), I64), code.now())


def _worker(code: Function) -> Value:
    thread, seen = code.change("add", Field.STARTED, 1) + 1, code.variable(0)
    with code.repeat_while(lambda: code.peek(Field.STOPPING).equals(0)):

        def sleep(waited: Value) -> None:
            with code.when(waited > _IDLE):
                code.change("add", Field.SLEEPING, 1)
                code.futex(_WAIT, seen.value)
                code.change("sub", Field.SLEEPING, 1)

        code.wait_while(lambda: code.peek(Field.CALLS).equals(seen.value), sleep)
        seen.value = code.peek(Field.CALLS)
        with code.when(code.change("add", Field.INSIDE, 1) < _CLOSED):
            code.through(code.get(Field.WALK, POINTER), code.model, thread)
        code.change("sub", Field.INSIDE, 1)
    return code.value(0, POINTER)


def _reserve(code: Function) -> Value:
    """Takes the bytes of the arena and of each thread's scratch. Gives whether there is room."""
    arena, scratch = code.parameter(I64), code.parameter(I64)
    needed = arena + scratch * code.get(Field.THREADS) + 64
    with code.when(needed > code.get(Field.CAPACITY)):
        code.call("free", None, code.get(Field.MEMORY, POINTER))
        # Large pages spare the address translation, if there is enough to fill half of one.
        unit = (needed > _HUGE_PAGE // 2).choose(_HUGE_PAGE, 4096)
        size = (needed + unit - 1) // unit * unit
        memory = code.libc("aligned_alloc", unit, size, result=POINTER)
        code.libc("madvise", memory, size, code.value(_USE_HUGE_PAGES, I32))
        code.set(Field.MEMORY, memory)
        code.set(Field.CAPACITY, memory.differs(0).choose(size, 0))
    code.set(Field.SCRATCH, code.get(Field.MEMORY, POINTER).offset(arena, I8))
    code.set(Field.SCRATCH_SIZE, scratch)
    return code.get(Field.CAPACITY) > 0


def _keep_workers_off_this_core(code: Function) -> None:
    """Linux may wake a thread on its waker's core, and leave the two there for seconds."""
    core = code.libc("sched_getcpu").to(I64)
    moved = (core + 1).differs(code.get(Field.CORE)) & (core >= 0) & (core < 8 * _CORE_SET_BYTES)
    # A fork has the handles, but not the threads.
    with code.when(moved), code.when(code.libc("getpid").to(I64).equals(code.get(Field.PROCESS))):
        code.set(Field.CORE, core + 1)
        cores = code.on_stack(I8, _CORE_SET_BYTES)
        failed = code.libc("sched_getaffinity", code.value(0, I32), _CORE_SET_BYTES, cores)
        with code.when(failed.equals(0)), code.loop(1, code.get(Field.THREADS)) as thread:
            word = cores.offset(core // 64, I64)
            code.store(word, code.load(word, I64) & ~(code.value(1, I64) << core % 64))
            code.libc("pthread_setaffinity_np", code.handle(thread), _CORE_SET_BYTES, cores)


def _launch(code: Function) -> None:
    """Takes the function that goes through the stages, and whether any has several tasks."""
    walk, parallel = code.parameter(POINTER), code.parameter(I64).differs(0)
    code.set(Field.WALK, walk)
    code.set(Field.DONE, 0)
    with code.loop(0, code.get(Field.THREADS)) as thread:
        code.store(code.word(code.taken(thread)), code.value(0, I64))
    with code.when(parallel):
        _keep_workers_off_this_core(code)
        code.change("sub", Field.INSIDE, _CLOSED)
        code.wake_all()
    code.through(walk, code.model, code.value(0, I64))
    with code.when(parallel):
        code.change("add", Field.INSIDE, _CLOSED)
        code.wait_while(lambda: code.peek(Field.INSIDE) > _CLOSED)


def model_create(code: Function) -> Value:
    weights, wanted = code.model, code.parameter(I64).at_least(1).at_most(MOST_THREADS)
    code.model = code.libc("aligned_alloc", 128, 8 * _WORDS, result=POINTER)
    with code.when(code.model.differs(0)):
        code.libc("memset", code.model, code.value(0, I32), 8 * _WORDS, result=POINTER)
        code.set(Field.WEIGHTS, weights)
        code.set(Field.INSIDE, _CLOSED)
        code.set(Field.PROCESS, code.libc("getpid").to(I64))
        count = code.variable(1)
        with code.loop(1, wanted):
            handle = code.word(code.taken(count.value) + 1)
            worker = Value(code, POINTER, "@worker")
            failure = code.libc(
                "pthread_create", handle, code.value(0, POINTER), worker, code.model
            )
            count.value = count.value + failure.equals(0).to(I64)
        code.set(Field.THREADS, count.value)
    return code.model


def model_time_into(code: Function) -> None:
    code.set(Field.TIMES, code.parameter(POINTER))


def model_destroy(code: Function) -> None:
    code.change("add", Field.STOPPING, 1)
    code.wake_all()
    with code.loop(1, code.get(Field.THREADS)) as thread:
        code.libc(
            "pthread_join",
            code.handle(thread),
            code.value(0, POINTER),
        )
    code.call("free", None, code.get(Field.MEMORY, POINTER))
    code.call("free", None, code.model)
