"""What the GPU and CPU back ends share: everything between a Program and the code of each kernel.

`plan.make_plan(program, backend, tune)` does all of this, or finds the result in the disk cache:

1. optimise the Program, and split off what the host computes from weights and from Python numbers;
2. `writes.lower_writes`: give each Write a private base to update in place, and settle last-wins order;
3. `fusion.fuse`: group statements into Kernels (`form.py`), whose tensors are flat and whose reductions nest;
4. `merging.merge`: let kernels over the same points share a pass, then `loops.tidy` their indices;
5. for each distinct kernel, ask the back end to `arrange` it, for its `schedules`, and for one's `stages`;
6. `memory.assign_buffers`: share buffers among the temporaries.

A back end supplies two things:

- A `backend.Backend`, which is its schedules and its rendering. To choose a schedule it has
  `contraction.find_contraction` (the rows, columns and operands of a tiled reduction), `packing.Packer`
  (store an operand made of weights in any layout, once) and `partials.split_reductions` (several workers
  per reduction, then a finishing kernel). Its `prepare` may use `layouts`, and its `group` may use
  `nesting` (tables that are never stored) and `grouping` (kernels that share rows).
- A `device.Device`, whose Runner executes a Plan's steps in order. `host.HostStages` gives it the values
  of the plan's held inputs, and turns each call's feeds into the plan's fed inputs.

The module that holds them has a function `default_device()`, and is named in `pmlang.api.targets`. If its
renderer honours a `form.Repetition`, `dynamic_rows` makes kernels that serve any number of rows.
"""
