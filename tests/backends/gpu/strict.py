"""Running an H100's kernels on whatever adapter there is, so that faults which it would forgive show.

Every subscript in a shader is checked, shuffles span 32 threads, and workgroup memory starts as rubbish.
A software driver runs threads and workgroups one after another, so a race goes the same way each time;
`backwards` numbers them from the other end, and so sends it the other way.
"""

import re
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np

from pmlang.backends.gpu.backend import GpuBackend
from pmlang.backends.gpu.codegen import folds
from pmlang.backends.gpu.device import GpuDevice
from pmlang.backends.gpu.runtime import native
from pmlang.backends.gpu.runtime.runner import GpuArray, Pool
from pmlang.ir.sizes import current

_SUBGROUP = 32
_CHECK = """
@group(0) @binding({binding}) var<storage, read_write> strays: atomic<u32>;
var<private> has_strayed: bool;
fn within(at: u32, size: u32) -> u32 {{ has_strayed |= at >= size; return min(at, size - 1u); }}
"""
_REPORT = "if (has_strayed) { atomicAdd(&strays, 1u); }"
_SHUFFLE = """
var<workgroup> lanes: array<u32, {threads}>;
fn shuffle(word: u32, thread: u32, mask: u32) -> u32 {{
  lanes[thread] = word; workgroupBarrier(); let other = lanes[thread ^ mask]; workgroupBarrier();
  return other;
}}
"""


def workgroup_bytes(source):
    """As WebGPU counts them. wgpu leaves it to the driver, and a software one has no limit."""
    total = 0
    for kind in re.findall(r"var<workgroup> \w+: (.*);", source):
        count = int(found[1]) if (found := re.search(r", (\d+)>$", kind)) else 1
        size = (8 if re.search(r"[fiu]64|vec2u", kind) else 4) * (4 if "vec4" in kind else 1) * count
        total += size + -size % 16
    return total


class StrictBackend(GpuBackend):
    """`choose` picks one of a kernel's schedules. With open sizes, the checks are right for one call."""

    def __init__(self, real, cores, backwards, choose):
        super().__init__(replace(real, subgroup=_SUBGROUP, workgroup_bytes=48 << 10, cores=cores))
        self.real, self.backwards, self.choose = real, backwards, choose
        self.signature += repr(np.random.default_rng().random())  # nothing of it is found in the cache

    def schedules(self, kernel):
        return [self.choose(super().schedules(kernel))]

    def stages(self, kernel, schedule):
        return [each._replace(render=partial(self._watch, each)) for each in super().stages(kernel, schedule)]

    def _watch(self, stage, kernel):
        with mock.patch.object(folds, "_read", partial(self._read, folds._read)):
            code = stage.render(kernel)
        assert workgroup_bytes(code.source) <= self.capabilities.workgroup_bytes
        return code._replace(source=self._strict(code))

    def _read(self, read, emitter, like, text):
        """A shuffle that reaches past the adapter's own subgroups goes through workgroup memory."""
        call = re.fullmatch(r"subgroupShuffleXor\((.+), (\d+)u\)", text)
        if call and int(call[2]) >= self.real.subgroup:
            text = f"bitcast<{like.register}>(shuffle(bitcast<u32>({call[1]}), thread, {call[2]}u))"
        return read(emitter, like, text)

    def _strict(self, code):
        head, body = re.split(r"(?<=group: vec3u\) \{)", code.source)
        threads = int(re.search(r"@workgroup_size\((\d+)\)", head)[1])
        arrays = re.findall(r"var<workgroup> (\w+): array<(.*), (\d+)>", head)
        sizes = {name: size for name, _, size in arrays}
        for name, tensor in zip(re.findall(r"var<storage, \w+> (\w+): array", head), code.kernel.tensors):
            halves = tensor.dtype.itemsize == 8 and f"{name}: array<atomic<u32>>" in head
            elements = current(self.capabilities.elements(tensor))
            sizes[name] = elements * (1 + halves) // (4 if name.endswith("x4") else 1)
        body = re.sub(
            rf"\b({'|'.join(sizes)})\[([^]]+)\]",
            lambda at: f"{at[1]}[within({at[2]}, {sizes[at[1]]}u)]",
            body,
        )
        body = body.replace("return;", f"{_REPORT} return;").rstrip()[:-1] + _REPORT + "}"
        helpers = _CHECK.format(binding=head.count("@group(0)"))
        helpers += _SHUFFLE.format(threads=threads) * ("shuffle(" in body)

        start = f"let thread = {f'{threads - 1}u - ' * self.backwards}own;"
        last = "vec3u({}u, {}u, 0u) - ".format(*(current(each) - 1 for each in code.launch.grid))
        start += f"let group = {last * self.backwards}own_group;"
        for name, kind, size in arrays:
            if "atomic" not in kind:
                start += (
                    f"for (var at = thread; at < {size}u; at += {threads}u) {{ {name}[at] = {kind}(777); }}"
                )
        head = head.replace(") thread: u32", ") own: u32").replace(") group: vec3u", ") own_group: vec3u")
        return head + start + "workgroupBarrier();" * bool(arrays) + body + helpers


class StrictDevice(GpuDevice):
    def __init__(self):
        super().__init__()
        self.strays = GpuArray(self, (1,), np.dtype("uint32"), Pool(self.handle, 16))

    def imitate(self, cores=132, backwards=False, choose=lambda schedules: schedules[0]):
        """With few `cores`, small programs get the schedules of large ones."""
        self.backend = StrictBackend(self.capabilities, cores, backwards, choose)
        self.upload(self.strays.buffer, np.zeros(1, np.uint32))
        return self

    def pipelines(self, launches):
        return {source: _Watched(self, source, launch) for source, launch in launches.items()}


class _Watched(native.Pipeline):
    def __init__(self, device, source, launch):
        super().__init__(device.handle, source, launch.reads, launch.writes + launch.has_checks + 1)
        self._strays = device.strays.buffer

    def bind(self, buffers):
        return super().bind([*buffers, self._strays])
