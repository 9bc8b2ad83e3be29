"""`Target`: the compiler's description of a CPU, with its instruction sets, vector registers and caches."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from tilery.support import config, forks
from tilery.support.dtypes import DType
from tilery.support.errors import CompileError, brief, choices

KIB = 1024
CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    """The CPU that code is compiled for, which need not be this machine's."""

    cpu: str
    """LLVM's name for the CPU. It only tunes the code; `features` alone decide which instructions may appear."""
    triple: str
    features: frozenset[str]
    l1_bytes: int
    l2_bytes: int
    threads: int = 1
    """How many threads default schedules divide their work for. Code runs on any number."""

    @property
    def architecture(self) -> str:
        return _architecture(self.triple)

    @property
    def has_mask_registers(self) -> bool:
        return "avx512vl" in self.features

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_mask_registers else 32 if "avx" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.architecture == "x86_64" and self.vector_bytes < 64 else 32

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or self.architecture == "aarch64"

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or self.architecture == "aarch64"

    @property
    def integer_vector_bytes(self) -> int:
        """AVX without AVX2 has wide registers only for floats."""
        return self.vector_bytes if "avx2" in self.features else 16

    @property
    def byte_dot_product(self) -> str | None:
        """The best of its extensions for dot products of bytes: "vnni", "sse2", "i8mm" or "dotprod"."""
        if ("avx512vnni" if self.has_mask_registers else "avxvnni") in self.features:
            return "vnni"
        return next((name for name in ("sse2", "i8mm", "dotprod") if name in self.features), None)

    @property
    def bfloat16_dot_product(self) -> str | None:
        """Its instruction for dot products of bfloat16 pairs, if it has one."""
        return "vdpbf16ps" if "avx512bf16" in self.features else "bfdot" if "bf16" in self.features else None

    def without_bfloat16(self) -> "Target":
        """For a compiler that cannot be made to use those instructions, since pairs are slower without them."""
        return replace(self, features=self.features - {"avx512bf16", "bf16"})

    def lanes(self, dtype: DType) -> int:
        """How many elements one vector register holds, in the type that they are calculated in."""
        return self.vector_bytes // dtype.arithmetic.size

    @property
    def is_runnable(self) -> bool:
        """Whether this machine can run its code."""
        return self.architecture == host().architecture and self.features <= host().features

    def check_runnable(self) -> None:
        if not self.is_runnable:
            raise CompileError(self.why_not_runnable())

    def why_not_runnable(self) -> str:
        machine = host()
        lack = f"lacks {', '.join(sorted(self.features - machine.features))}"
        if self.architecture != machine.architecture:
            lack = f"is {machine.architecture}, not {self.architecture}"
        return (
            f"code built for {self.cpu!r} cannot run here: this CPU ({machine.cpu}) {lack}. "
            "Compile with cpu='native' to run it; assembly() and explain() work for any CPU"
        )


_BASELINE = frozenset({"sse", "sse2"})
_SSE4 = _BASELINE | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"}
_AVX = _SSE4 | {"avx"}
_AVX2 = _AVX | {"avx2", "fma", "f16c", "bmi", "bmi2"}
_AVX512 = _AVX2 | {"avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd"}
_VNNI = _AVX512 | {"avx512vnni"}
_BF16 = _VNNI | {"avx512bf16"}
_NEON = frozenset({"neon"})
_DOTPROD = _NEON | {"dotprod"}
_I8MM = _DOTPROD | {"i8mm", "bf16"}
_ARM_FLAGS = {"asimddp": "dotprod", "i8mm": "i8mm", "bf16": "bf16"}

# Architecture, features, L2 cache in KiB, and the LLVM names of such CPUs.
_FAMILIES = (
    ("x86_64", _BASELINE, 256, "x86-64 k8 nocona core2 penryn"),
    ("x86_64", _SSE4, 256, "x86-64-v2 nehalem westmere silvermont goldmont tremont"),
    ("x86_64", _AVX, 256, "sandybridge ivybridge btver2 bdver1 bdver2 bdver3"),
    ("x86_64", _AVX2, 256, "x86-64-v3 haswell core-avx2 broadwell skylake"),
    ("x86_64", _AVX2, 512, "znver1 znver2 znver3"),
    ("x86_64", _AVX2 | {"avxvnni"}, 1280, "alderlake raptorlake meteorlake arrowlake lunarlake sierraforest"),
    ("x86_64", _AVX512, 512, "cannonlake"),
    ("x86_64", _AVX512, 1024, "x86-64-v4 skylake-avx512 skx"),
    ("x86_64", _VNNI, 512, "icelake-client rocketlake"),
    ("x86_64", _VNNI, 1024, "cascadelake"),
    ("x86_64", _BF16, 1024, "cooperlake znver4 znver5"),
    ("x86_64", _VNNI, 1280, "icelake-server tigerlake"),
    ("x86_64", _BF16, 2048, "sapphirerapids emeraldrapids graniterapids"),
    ("aarch64", _NEON, 256, "cortex-a53 cortex-a57 cortex-a72"),
    ("aarch64", _NEON, 1024, "a64fx"),
    ("aarch64", _DOTPROD, 256, "cortex-a55 cortex-a76 cortex-a78"),
    ("aarch64", _DOTPROD, 1024, "cortex-x1 neoverse-n1"),
    ("aarch64", _DOTPROD, 2048, "apple-m1"),
    ("aarch64", _I8MM, 256, "cortex-a710"),
    ("aarch64", _I8MM, 1024, "neoverse-n2 neoverse-v1 neoverse-v2 ampere1"),
    ("aarch64", _I8MM, 2048, "apple-m2 apple-m3 apple-m4"),
)
_KNOWN_CPUS = {name: family[:3] for family in _FAMILIES for name in family[3].split()}


def target_for(cpu: str = "native") -> Target:
    """The target of an LLVM CPU name. "native" is TILERY_CPU if that is set, else this machine."""
    return replace(_named(config.default_cpu() if cpu == "native" else cpu), threads=config.thread_count())


def _named(name: str) -> Target:
    if name == "native":
        return host()
    if not isinstance(name, str) or name not in _KNOWN_CPUS:
        if name == host().cpu:
            return host()
        raise CompileError(f"unknown CPU {brief(name)}; the CPUs are 'native', {choices(_KNOWN_CPUS)}")
    architecture, features, l2_kib = _KNOWN_CPUS[name]
    triple = host().triple if architecture == host().architecture else f"{architecture}-unknown-linux-gnu"
    return Target(name, triple, features, 32 * KIB, l2_kib * KIB)


@cache
@forks.postponed()
def host() -> Target:
    """This machine's CPU."""
    cpu, triple = llvm.get_host_cpu_name(), llvm.get_process_triple()
    try:
        features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot list them on every system
        features = frozenset()
    features |= {"x86_64": _BASELINE, "aarch64": _NEON}.get(_architecture(triple), frozenset())
    if _architecture(triple) == "aarch64":
        features |= _arm_extensions(cpu)
    l2_kib = _KNOWN_CPUS[cpu][2] if cpu in _KNOWN_CPUS else 256
    return Target(cpu, triple, features, _cache_bytes(1) or 32 * KIB, _cache_bytes(2) or l2_kib * KIB)


def _arm_extensions(cpu: str) -> frozenset[str]:
    """LLVM does not report these. Linux lists them, and elsewhere the CPU's name tells."""
    if words := config.read_words(Path("/proc/cpuinfo")):
        return frozenset(name for flag, name in _ARM_FLAGS.items() if flag in words)
    return _KNOWN_CPUS[cpu][1] if cpu in _KNOWN_CPUS else _NEON


def _architecture(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")


def _cache_bytes(level: int) -> int | None:
    """The size of the data cache of that level, if Linux reports it."""
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        facts = [word for name in ("level", "type", "size") for word in config.read_words(folder / name)]
        if len(facts) == 3 and facts[0] == str(level) and facts[1] != "Instruction" and facts[2][-1] == "K":
            return int(facts[2][:-1]) * KIB
    return None
