"""From a Program to a Plan, for every target that runs kernels.

`plan.make_plan(program, backend, tune)` does all of this, or finds the result in the disk `cache`:

1. optimise the Program, and split off what the `host` computes from weights and from Python numbers;
2. with the package `kernel`, cut it at its Loops, and fuse each stretch's statements into Kernels,
   again if a temporary turns out too large and can be made in slices;
3. ask the back end to `arrange` each kernel and to `group` them;
4. in `steps`, ask it for each distinct kernel's `schedules`, and for one's `stages`, which are loop nests;
5. share buffers among the temporaries.

A back end supplies a `backend.Backend`, which is its recipes and its renderer, and a `device.Device`, whose
Runner executes a Plan's steps. The module that holds them has a function `default_device()`, and is named in
`pmlang.api.targets`.
"""
